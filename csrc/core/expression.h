// A parsed equation, and the facts about operands that a plan may depend on.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/containers.h"
#include "core/element.h"

namespace fasteinsum {

using Labels = std::vector<int>;
using Sizes = std::vector<int64_t>;

// Labels are numbered as torch numbers them: the result's axes are 0 to rank - 1, the summed
// labels follow. A label that no term has is of size 1.
struct Expression {
  std::vector<Labels> terms;
  int rank = 0;
  int label_count = 0;

  // If so, a view of the operand is the result.
  bool only_reorders() const { return terms.size() == 1 && label_count == rank; }
};

inline bool has_repeats(const Labels& term) {
  return ranges::any_of(term, [&](int label) { return ranges::count(term, label) > 1; });
}

// Pairs to contract. Operands count from 0, and each pair's result takes the next number.
using Path = std::vector<std::array<int, 2>>;
using PathSpan = std::span<const std::array<int, 2>>;

Path left_to_right(int operands);
// Whether two paths make the same intermediates, in whatever sequence.
bool is_same_tree(PathSpan first, PathSpan second);

// All that a plan knows of a tensor, apart from its sizes and strides. Operands and the nodes of a tree hold
// this record, and a cache's key holds its bytes, so a new property reaches all three.
struct Properties {
  Element type = Element::U8;
  bool conjugated = false, negated = false;  // lazily
  bool is_unsigned = false;                  // an array's: it matters only when the integers are converted
  bool learns = false;                       // autograd will ask for its gradient
  int8_t twin =
      -1;  // an earlier operand that starts at the same address, and reads its bits as the same numbers

  bool reads_bits_like(const Properties& other) const {
    return type == other.type && is_unsigned == other.is_unsigned;
  }
};

struct Operand : Properties {
  std::span<const int64_t> sizes, strides;

  double bytes() const;  // as if it were dense
};

using Operands = InlineVector<Operand, 6>;

Element common_type(std::span<const Operand> operands);
Sizes contiguous_strides(std::span<const int64_t> sizes);

// Finds the twins, given whether two operands start at one address. Among many, the search would cost too
// much.
template <class Coincide>
void find_twins(std::span<Operand> operands, const Coincide& coincide) {
  constexpr size_t kMostOperands = 8;
  for (size_t i = 1; i < operands.size() && operands.size() <= kMostOperands; ++i) {
    for (int earlier = i - 1; earlier >= 0; --earlier) {
      if (coincide(earlier, i) && operands[i].reads_bits_like(operands[earlier])) operands[i].twin = earlier;
    }
  }
}

// False may also mean that its strides interleave too oddly to tell.
bool has_distinct_elements(const Operand& tensor);

// Counts the tensors that have each label and are still to be contracted, and so knows where a sum ends.
class Holders {
 public:
  explicit Holders(const Expression& expression) : rank_(expression.rank), counts_(expression.label_count) {}

  void add(int label) { ++counts_[label]; }
  int count(int label) const { return counts_[label]; }
  bool is_finished(int label) const { return label >= rank_ && counts_[label] == 1; }

  // The axes of two tensors together, which from now on count as one. The finished ones are still there.
  template <class Axis, class LabelOf = std::identity>
  std::vector<Axis> merge(const std::vector<Axis>& left, const std::vector<Axis>& right,
                          LabelOf label_of = {}) {
    std::vector<Axis> merged;
    merged.reserve(left.size() + right.size());
    merged = left;
    for (const Axis& axis : right) {
      if (const int label = std::invoke(label_of, axis); ranges::count(left, label, label_of))
        --counts_[label];
      else
        merged.push_back(axis);
    }
    return merged;
  }

 private:
  int rank_;
  std::vector<int> counts_;
};

// Each label's size. Returns false if the operands disagree, and then tells `clash` the operand and its axis.
bool bind_sizes(const Expression& expression, std::span<const Operand> operands, Sizes& sizes,
                std::array<int, 2>* clash = nullptr);

// For every operand and then every pair of the path, the labels of a size other than 1 that it has.
std::vector<Labels> labels_along(const Expression& expression, std::span<const Operand> operands,
                                 PathSpan path);

// For the same tensors, whether a sum makes them: an operand's over labels that it alone has, and a pair's
// over labels that both of its tensors have.
std::vector<bool> find_sums(const Expression& expression, std::span<const Operand> operands, PathSpan path);

// Whether the operand has this axis only as a repetition of the same elements.
inline bool is_expanded(const Operand& operand, size_t axis) {
  return operand.sizes[axis] > 1 && operand.strides[axis] == 0;
}

constexpr int kLetters = 52;  // and torch and NumPy have no other labels

// The character for a label. They sort as their numbers do, and the first are torch's letters.
constexpr char32_t symbol_of(int label) {
  if (label < kLetters) return label < 26 ? 'A' + label : 'a' + label - 26;
  return label < 0x5000 ? 0x4e00 + label : 0x20000 + label;  // in blocks without spaces or arrows
}

// With nothing but ASCII letters, punctuation and spaces, as torch and NumPy want it.
bool is_plainly_spelled(std::string_view equation);
// An equation in UTF-8 that means the same. Its first 52 labels are torch's.
std::string spell(const Expression& expression);

// Sums over pairs of axes, which may count from the end. Nothing unless both lists are of one length, and
// name different axes.
std::optional<Expression> tensordot_expression(int left_rank, int right_rank,
                                               std::span<const int64_t> left_axes,
                                               std::span<const int64_t> right_axes);

// Numbers the labels of some terms afresh, so that `output` is the result.
Expression renumbered(std::vector<Labels> terms, const Labels& output);

// An operand's gradient is a contraction too: of the cotangent and then the other operands. It keeps the
// labels along which the gradient is `varying`.
Expression gradient_expression(const Expression& expression, int operand, const Labels& varying);
// The order in which reverse mode would contract those, after a forward pass along this path.
Path gradient_path(PathSpan path, int operand);

}  // namespace fasteinsum
