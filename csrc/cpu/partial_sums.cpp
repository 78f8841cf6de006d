#include "cpu/partial_sums.h"

#include "cpu/machine.h"

namespace fasteinsum::cpu {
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
