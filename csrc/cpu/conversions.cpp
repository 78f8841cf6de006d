#include "cpu/conversions.h"

#include <tuple>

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
  return is_complex(result.type) && !result.scaled && (is_mixed(left, right) || is_mixed(right, left));
}

}  // namespace

void skip_conversions(Tree& tree, const Device& device) {
  if (tree.semiring != Semiring::Plain || int(tree.nodes.size()) == tree.inputs + 1) return;
  for (int index : tree.order()) {
    Node& node = tree.nodes[index];
    if (node.right < 0) {
      // A copy can convert by itself.
      const bool only_copies = unconverted(tree, index) != index && !node.scaled;
      if (only_copies && tree.nodes[node.left].type == node.type) node.left = unconverted(tree, node.left);
      continue;
    }
    const std::array<int, 2> before = {node.left, node.right};
    const std::array<int, 2> after = {unconverted(tree, node.left), unconverted(tree, node.right)};
    if (after == before || !can_read(tree.nodes[after[kLeft]], tree.nodes[after[kRight]], node)) continue;
    double cycles = device.price(tree.step(index));
    for (Side side : {kLeft, kRight}) {
      if (after[side] != before[side])
        cycles += device.price(tree.step(before[side])) + device.price_keeping(tree.bytes(before[side]));
    }
    std::tie(node.left, node.right) = std::tuple_cat(after);
    if (device.price(tree.step(index)) > cycles) std::tie(node.left, node.right) = std::tuple_cat(before);
  }
}

}  // namespace fasteinsum::cpu
