// Attention as one node: a product, a softmax over its rows, and another product, with the scores never
// written out. In "bhid,bjd,bje->bhie", b is a batch, h and i are queries, j the keys, d the dot product, and
// e features.
#pragma once

#include "core/expression.h"

namespace fasteinsum {

enum class Role : uint8_t { Batch, Query, Key, Dot, Feature, None };

// The terms are those of the query, the key, the value, and perhaps a bias.
Role role_of(const Expression& expression, int label);

struct AttentionOptions {
  std::optional<double> scale = std::nullopt;  // by default, one over the root of the dot product's length
  int causal = -1;                             // the label of a query's position, past which it sees no key
  // Where a bias of bools is false, the score becomes this. Without it, minus infinity is added.
  std::optional<double> fill = std::nullopt;
  bool hidden_rows_are_nan = false;  // as after a plain softmax. Otherwise a query that sees no key gives 0.
  bool has_backward = false;         // which has to find the very same scores
};

struct Attention {
  // The last five are for backward. The logarithm of each row's sum is optional in forward.
  enum Tensor {
    kQuery,
    kKey,
    kValue,
    kBias,
    kOutput,
    kLogSum,
    kCotangent,
    kQueryGradient,
    kKeyGradient,
    kValueGradient,
    kBiasGradient,  // which starts as zeros, and is added to
    kTensors
  };
  struct Axis {
    int64_t size;
    Role role;
    std::array<int64_t, kTensors> stride = {};
  };
  using Axes = std::vector<Axis>;  // innermost first

  // It throws a Mistake unless the expression is an attention, of a float type.
  Attention(const Expression& expression, const Sizes& label_sizes, Element type,
            const AttentionOptions& options);

  // From now on, each run of this many indices of the label shares one key and one value.
  void share_heads(int label, int64_t heads_in_group);
  void place(Tensor tensor, std::span<const int> term, const Operand& operand);

  bool has(Tensor tensor) const { return types[tensor].has_value(); }
  bool is_backward() const { return has(kCotangent); }
  // As few as can be. A batch axis that keys and values lack counts among the queries.
  Axes axes_of(Role role) const;

  Element type;
  AttentionOptions options;  // with a scale
  std::array<std::optional<Element>, kTensors> types = {};
  // A huge bias would swallow the logarithm of a sum. So it may come in two parts: the greatest score, and in
  // the next element the rest.
  bool has_log_in_parts = false;
  // Threads add into separate copies of the bias's gradient, which lie this many elements apart.
  int64_t bias_copies = 1, bias_copy_stride = 0;

 private:
  Axes axes_;  // by label, and then the heads within a group
  int shared_label_ = -1;
};

int64_t volume(const Attention::Axes& axes);
// The offsets in one tensor of `count` flat indices.
void list_offsets(const Attention::Axes& axes, Attention::Tensor tensor, int64_t first, int64_t count,
                  int64_t* offsets);

}  // namespace fasteinsum
