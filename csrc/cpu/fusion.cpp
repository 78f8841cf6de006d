#include "cpu/fusion.h"

#include "cpu/costs.h"

namespace fasteinsum::cpu {
namespace {

constexpr size_t kMostMembers = 48;  // bounds the search on long chains
constexpr size_t kLabelsTried = 3;
constexpr double kSliceCycles = 150;

double price_members(const Tree& tree, const std::vector<int>& members, int root, const Device& device) {
  double cycles = 0;
  for (int node : members)
    cycles += device.price(tree.step(node)) + (node == root ? 0 : device.price_keeping(tree.bytes(node)));
  return cycles;
}

FusedSteps gather_members(const Tree& tree, int root, int label) {
  FusedSteps steps;
  steps.members = {root};
  for (size_t i = 0; i < steps.members.size(); ++i) {
    const Node& node = tree.nodes[steps.members[i]];
    for (int child : {node.left, node.right}) {
      if (child < 0) continue;
      const bool joins = child >= tree.inputs && tree.nodes[child].stride_of(label) != 0 &&
                         steps.members.size() < kMostMembers;
      (joins ? steps.members : steps.inputs).push_back(child);
    }
  }
  return steps;
}

// Cuts `label`, and then the root's other labels from the outside in, until intermediates fit in `room`.
bool choose_cuts(FusedSteps& steps, const Tree& tree, int label, int64_t room, const Machine& machine) {
  const std::span<const int> inner = std::span(steps.members).subspan(1);
  int64_t largest = 0;
  for (int node : inner) largest = std::max(largest, tree.bytes(node));
  std::vector<Axis> axes = tree.nodes[steps.members[0]].axes;
  std::ranges::sort(axes, std::greater{},
                    [&](const Axis& axis) { return std::pair(axis.label == label, axis.distance()); });

  int64_t wanted = round_up(std::max<int64_t>(ceil_div(largest, room), 2 * machine.threads), machine.threads);
  steps.cuts.clear();
  for (const Axis& axis : axes) {
    const auto holds = [&](int node) { return tree.nodes[node].stride_of(axis.label) != 0; };
    if (wanted <= 1 || !std::ranges::all_of(inner, holds)) continue;
    const int64_t size = tree.sizes[axis.label], extent = ceil_div(size, wanted);
    steps.cuts.push_back({axis.label, extent > 16 ? round_up(extent, 16) : extent});
    if (extent > 1) break;
    wanted = ceil_div(wanted, size);
  }
  return wanted <= 2 || steps.cuts.back().extent > 1;
}

}  // namespace

int64_t FusedSteps::count(const Tree& tree) const {
  int64_t slices = 1;
  for (const Cut& cut : cuts) slices *= ceil_div(tree.sizes[cut.label], cut.extent);
  return slices;
}

Tree FusedSteps::slice(const Tree& tree, int64_t last_extent, const Processor& processor) const {
  Tree part;
  part.sizes = tree.sizes;
  part.semiring = tree.semiring;
  for (const Cut& cut : cuts) part.sizes[cut.label] = &cut == &cuts.back() ? last_extent : 1;
  std::vector<int> old = inputs;
  old.insert(old.end(), members.begin(), members.end());
  part.root = part.inputs = inputs.size();
  for (int index : old) {
    Node& node = part.nodes.emplace_back(tree.nodes[index]);
    std::erase_if(node.axes, [&](const Axis& axis) { return part.sizes[axis.label] == 1; });
    const int position = part.nodes.size() - 1;
    node.fixed = position <= part.root;
    node.twin = -1;  // their slices may start apart
    if (node.fixed) node.whole_bytes = tree.bytes(index);
    for (int* child : {&node.left, &node.right}) {
      *child = position < part.root || *child < 0 ? -1 : std::ranges::find(old, *child) - old.begin();
    }
  }
  choose_layouts(part, processor.pricing());
  return part;
}

std::optional<FusedSteps> find_fused_steps(const Tree& tree, int root, const Processor& processor,
                                           int64_t& priced) {
  const Machine& machine = processor.machine();
  const Node& node = tree.nodes[root];
  const auto is_large = [&](int child) {
    return child >= tree.inputs && tree.bytes(child) > machine.caches.l2;
  };
  if (!is_large(node.left) && !is_large(node.right)) return std::nullopt;

  std::vector<Axis> axes = node.axes;
  std::erase_if(axes, [&](const Axis& axis) {
    const auto holds = [&](int child) {
      return is_large(child) && tree.nodes[child].stride_of(axis.label) != 0;
    };
    return !holds(node.left) && !holds(node.right);
  });
  std::ranges::sort(axes, std::greater{}, &Axis::distance);
  // The outermost label makes the most contiguous slices, and the longest labels the finest.
  if (!axes.empty())
    std::ranges::stable_sort(axes.begin() + 1, axes.end(), std::greater{},
                             [&](const Axis& axis) { return tree.sizes[axis.label]; });
  axes.resize(std::min(axes.size(), kLabelsTried));

  std::optional<FusedSteps> best;
  double most_saved = 0;
  for (const Axis& axis : axes) {
    FusedSteps steps = gather_members(tree, root, axis.label);
    priced += steps.members.size();
    const double whole = price_members(tree, steps.members, root, processor);
    for (int64_t room : {machine.caches.l2 / 4, machine.caches.l2 * 2, machine.caches.l2 * 8}) {
      if (!choose_cuts(steps, tree, axis.label, room, machine)) continue;
      const FusedSteps::Cut& last = steps.cuts.back();
      const Tree part = steps.slice(tree, last.extent, processor);
      const int64_t count = steps.count(tree), size = tree.sizes[last.label];
      double cycles =
          price_members(part, part.order(), part.root, processor) + kSliceCycles * steps.members.size();
      // A cut through the cache lines of a tensor fetches them once for every slice.
      for (int outer = 0; outer <= part.root; ++outer) {
        int64_t least = kLineBytes;
        for (const Axis& kept : part.nodes[outer].axes)
          least = std::min(least, kept.distance() * bytes_of(part.nodes[outer].type));
        const int64_t run =
            least == bytes_of(part.nodes[outer].type) && part.nodes[outer].stride_of(last.label) == 1
                ? last.extent * least
                : kLineBytes;
        const double waste =
            std::max(double(least) / bytes_of(part.nodes[outer].type), double(kLineBytes) / run) - 1;
        cycles += waste * part.bytes(outer) * cost::kMemoryByte;
      }
      const double uneven = double(round_up(count, machine.threads)) * size / round_up(size, last.extent);
      if (const double saved = whole - cycles * uneven; saved > most_saved) {
        most_saved = saved;
        best = steps;
      }
    }
  }
  return best;
}

}  // namespace fasteinsum::cpu
