// A whole contraction as a tree of steps, with a memory layout for every tensor in it.
#pragma once

#include "core/expression.h"
#include "core/step.h"

namespace fasteinsum {

struct Axis {
  int label;
  int64_t stride;
  int64_t distance() const { return std::abs(stride); }
  bool operator==(const Axis&) const = default;
};

struct Node : Properties {
  Node() = default;
  Node(const Properties& properties, std::vector<Axis> its_axes, int its_left = -1, int its_right = -1)
      : Properties(properties), axes(std::move(its_axes)), left(its_left), right(its_right) {}

  std::vector<Axis> axes;  // without those of size 1 or stride 0; a diagonal is one axis
  int left = -1, right = -1;
  int addend = -1;     // an input
  bool fixed = false;  // the strides are not ours to choose
  // These five are its step's.
  Repeats repeats = {};
  bool scaled = false, adds_to_zero = false;
  RangeCheck check = RangeCheck::None;
  int64_t whole_bytes = 0;

  bool is_input() const { return left < 0; }
  bool adds_more() const { return scaled || addend >= 0; }  // to its sums, before it rounds them
  int64_t stride_of(int label) const {
    for (const Axis& axis : axes) {
      if (axis.label == label) return axis.stride;
    }
    return 0;
  }
};

struct Tree {
  Sizes sizes;              // by label
  std::vector<Node> nodes;  // the inputs come first
  int inputs = 0;
  int root = 0;
  Semiring semiring = Semiring::Plain;
  Labels split_from;  // for each label that split_label has added, the expression's own

  int add(Node node);
  // Makes two labels of one, in every tensor. Returns the new one, which is the inner and has this size.
  int split_label(int label, int64_t size);
  int label_in_expression(int label) const;
  int larger_operand(int node) const;
  Step step(int node) const;
  int first_twin(int node) const { return nodes[node].twin < 0 ? node : nodes[node].twin; }
  int64_t elements(int node) const;
  int64_t bytes(int node) const { return elements(node) * bytes_of(nodes[node].type); }
  // The computed nodes, each after those that it reads, and depth first so that few are alive at once.
  std::vector<int> order() const;
  // Gives a node dense strides, with its first axis outermost.
  void lay_out_densely(int node);
};

struct TreeOptions {
  Element result = Element::F32;
  Element working = result;  // of the intermediates
  Semiring semiring = Semiring::Plain;
  bool scaled = false;
  bool checks_range = false;
  // Which steps add to zero even without a sum: see engine/signs.h.
  enum Zeros : uint8_t {
    AsTheyCome,
    OfLastStep,
    OfSums  // those that have one by the equation, though nothing may vary along it
  } zeros = AsTheyCome;
  // An operand that is expanded along a sum is written out, as torch does, so that no sum is taken early.
  bool writes_out_sums = false;
  // By axis of the result, unless it has no addend. That is one more input, after the operands.
  std::span<const int64_t> addend_strides = {};
};

// The result must not be empty. Sums that involve one operand alone, conversions and the repetition along
// expanded axes become steps of their own.
Tree grow_tree(const Expression& expression, std::span<const Operand> operands, const Sizes& sizes,
               PathSpan path, TreeOptions options, std::span<const int64_t> result_strides);

// The tree's one step, found without growing it. Nothing unless there are two operands of the result's type,
// neither lazily negated nor expanded, with no sum of their own.
std::optional<Step> only_step(const Expression& expression, std::span<const Operand> operands,
                              const Sizes& sizes, const TreeOptions& options,
                              std::span<const int64_t> result_strides);

// One line of a printed plan.
struct PlanRow : StepReport {
  std::vector<Labels> terms;  // outermost first, as they lie in memory; the last is the result
  std::array<int64_t, 4> batch_m_n_k;
  int64_t live_bytes = 0;  // of intermediates
  int64_t slices = 1;
  double flops = 0;
  bool is_complex = false;  // a real operand beside a complex one makes a real step

  // The step runs on this many slices, which together do `work` times as much as the first.
  void repeat(int64_t count, double work) {
    slices *= count;
    flops *= work;
    copied_bytes *= work;
    sharing.cycles *= work;
  }
};

PlanRow row_for(const Tree& tree, int node, const StepReport& report);

}  // namespace fasteinsum
