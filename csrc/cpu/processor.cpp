#include "cpu/processor.h"

#include "cpu/costs.h"
#include "cpu/sliced_task.h"
#include "cpu/symmetric_task.h"

namespace fasteinsum::cpu {
namespace {

constexpr int64_t kLeastProductsForLayouts = 1 << 13;
constexpr int64_t kMostStepsPriced = 1 << 13;  // bounds the search for slices in a very long contraction

}  // namespace

std::unique_ptr<const Task> Processor::compile(const Step& step) const {
  const Choice choice = forced_ ? force(*forced_, step, machine_) : choose(step, machine_);
  if (SymmetricTask::applies(step)) return std::make_unique<SymmetricTask>(step, machine_, choice);
  return std::make_unique<KernelTask>(step, machine_, choice);
}

Pricing Processor::pricing() const { return {*this, kLeastProductsForLayouts, cost::kMemoryByte}; }

void Processor::arrange(Tree& tree) const {
  choose_layouts(tree, pricing());
  if (!forced_) rearrange_small_inputs(tree, pricing(), machine_.caches.l2 * 2);
}

std::map<int, Fusion> Processor::fuse(const Tree& tree, bool described) const {
  std::map<int, Fusion> fusions;
  if (forced_ || int(tree.nodes.size()) == tree.inputs + 1) return fusions;
  const std::vector<int> order = tree.order();
  std::vector<bool> absorbed(tree.nodes.size());
  int64_t priced = 0;
  for (auto node = order.rbegin(); node != order.rend() && priced < kMostStepsPriced; ++node) {
    const std::optional<Slicing> slicing =
        absorbed[*node] ? std::nullopt : find_slicing(tree, *node, *this, priced);
    if (!slicing) continue;
    for (int member : slicing->members) absorbed[member] = true;
    Fusion& fusion = fusions[*node] = {slicing->members, slicing->inputs, nullptr, {}};
    fusion.task = std::make_unique<SlicedTask>(tree, *slicing, machine_, described ? &fusion.rows : nullptr);
  }
  return fusions;
}

// Cycles to write it and read it back, beyond what they cost within L2.
double Processor::price_keeping(int64_t bytes) const {
  if (bytes <= machine_.caches.l2 / 2) return 0;
  return 2 * bytes * (bytes <= machine_.caches.l3 / 4 ? cost::kCachedByte : 2 * cost::kMemoryByte);
}

}  // namespace fasteinsum::cpu
