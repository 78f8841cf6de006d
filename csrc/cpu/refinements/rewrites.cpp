#include "cpu/refinements/rewrites.h"

#include <tuple>

#include "cpu/machine.h"

namespace fasteinsum::cpu {
namespace {

// What a node converts, or the node itself if it does something else.
int unconverted(const Tree& tree, int index) {
  const Node& node = tree.nodes[index];
  const bool converts =
      !node.is_input() && node.right < 0 && node.repeats.once() &&
      ranges::is_permutation(tree.nodes[node.left].axes, node.axes, {}, &Axis::label, &Axis::label);
  return converts ? node.left : index;
}

bool can_read(const Node& left, const Node& right, const Node& result) {
  const auto is_narrow = [](const Node& node) {
    return node.type == Element::U8 ||
           ((node.type == Element::I8 || node.type == Element::I16) && !node.is_unsigned);
  };
  if (result.type == Element::I32) return left.type == right.type && is_narrow(left) && is_narrow(right);
  const auto is_mixed = [&](const Node& real, const Node& complex) {
    return complex.type == result.type && real.type == real_of(result.type) && !complex.conjugated;
  };
  return is_complex(result.type) && !result.adds_more() && (is_mixed(left, right) || is_mixed(right, left));
}

}  // namespace

void skip_conversions(Tree& tree, const Device& device) {
  if (tree.semiring != Semiring::Plain || int(tree.nodes.size()) == tree.inputs + 1) return;
  for (int index : tree.order()) {
    Node& node = tree.nodes[index];
    if (node.right < 0) {
      // A copy can convert by itself.
      const bool only_copies = unconverted(tree, index) != index && !node.adds_more() && !node.adds_to_zero;
      if (only_copies && tree.nodes[node.left].type == node.type) node.left = unconverted(tree, node.left);
      continue;
    }
    const std::array<int, 2> before = {node.left, node.right};
    const std::array<int, 2> after = {unconverted(tree, node.left), unconverted(tree, node.right)};
    if (after == before || !can_read(tree.nodes[after[kLeft]], tree.nodes[after[kRight]], node)) continue;
    // Without the products of its imaginary zeros, a real operand could give a bare product other signs.
    const Step step = tree.step(index);
    if (is_complex(node.type) && !step.adds_to_zero && ranges::none_of(step.dims, &Dim::is_summed)) continue;
    double cycles = device.price(step);
    for (Side side : {kLeft, kRight}) {
      if (after[side] != before[side])
        cycles += device.price(tree.step(before[side])) + device.price_keeping(tree.bytes(before[side]));
    }
    std::tie(node.left, node.right) = std::tuple_cat(after);
    if (device.price(tree.step(index)) > cycles) std::tie(node.left, node.right) = std::tuple_cat(before);
  }
}

namespace {

constexpr int64_t kLeastRows = 128, kLeastElements = 8192;  // for a second step to pay
constexpr int64_t kMostPartialBytes = 1 << 20;
constexpr double kLeastGain = 1.3;

struct ShortRows {
  int label;       // which numbers them, and is summed
  int64_t joined;  // how many are taken as one
};

// Sixteen rows of any length are whole vectors. Failing that, any divisor will do that makes a few.
std::optional<int64_t> rows_to_join(int64_t rows) {
  constexpr int64_t kBest = 16, kFewest = 8, kMost = 64;
  if (rows % kBest == 0) return kBest;
  for (int64_t joined = kFewest; joined <= kMost; ++joined) {
    if (rows % joined == 0) return joined;
  }
  return std::nullopt;
}

std::optional<ShortRows> find_short_rows(const Tree& tree, int index) {
  const int larger = tree.larger_operand(index);
  if (tree.elements(larger) < kLeastElements) return std::nullopt;
  const std::vector<Axis>& axes = tree.nodes[larger].axes;
  for (int64_t length = 1; length * bytes_of(tree.nodes[larger].type) < kLineBytes;) {
    const auto next = ranges::find(axes, length, &Axis::stride);
    if (next == axes.end()) break;
    const int64_t size = tree.sizes[next->label];
    if (tree.nodes[index].stride_of(next->label) == 0) {
      const std::optional<int64_t> joined =
          length > 1 && size >= kLeastRows ? rows_to_join(size) : std::nullopt;
      return joined ? std::optional(ShortRows{next->label, *joined}) : std::nullopt;
    }
    length *= size;
  }
  return std::nullopt;
}

// The node is left with the sum of the parts. Returns the new one that computes them.
int split_off_parts(Tree& tree, int index, ShortRows rows) {
  const int inner = tree.split_label(rows.label, rows.joined);
  const Node& node = tree.nodes[index];
  const Element type = is_half(node.type) ? Element::F32 : node.type;  // integers wrap alike in parts
  Node parts({type}, node.axes, node.left, node.right);
  parts.check = node.check;
  parts.axes.push_back({inner, 0});
  const Node& larger = tree.nodes[tree.larger_operand(index)];
  ranges::stable_sort(parts.axes, std::greater{}, [&](const Axis& axis) {
    const int64_t stride = larger.stride_of(axis.label);
    return stride == 0 ? INT64_MAX : std::abs(stride);
  });
  const int added = tree.add(std::move(parts));
  tree.lay_out_densely(added);
  tree.nodes[index].left = added;
  tree.nodes[index].right = -1;
  return added;
}

}  // namespace

void join_short_rows(Tree& tree, const Device& device) {
  constexpr size_t kMostNodes = 64;  // since each trial copies the tree
  if (tree.semiring != Semiring::Plain || tree.nodes.size() > kMostNodes) return;
  for (int index = tree.inputs, end = tree.nodes.size(); index < end; ++index) {
    const std::optional<ShortRows> rows = find_short_rows(tree, index);
    if (!rows || tree.nodes[index].type == Element::Bool) continue;
    Tree joined = tree;
    const int parts = split_off_parts(joined, index, *rows);
    if (joined.bytes(parts) > kMostPartialBytes) continue;
    const double cycles = device.price(joined.step(parts)) + device.price(joined.step(index));
    if (kLeastGain * cycles < device.price(tree.step(index))) tree = std::move(joined);
  }
}

}  // namespace fasteinsum::cpu
