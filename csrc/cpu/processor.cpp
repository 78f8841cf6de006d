#include "cpu/processor.h"

#include <cmath>

#include "cpu/costs.h"
#include "cpu/pass_task.h"
#include "cpu/refinements/fusion.h"
#include "cpu/refinements/range.h"
#include "cpu/refinements/rewrites.h"
#include "cpu/refinements/windows.h"
#include "cpu/refinements/zeros.h"
#include "cpu/task.h"

namespace fasteinsum::cpu {
namespace {

constexpr int64_t kLeastProductsForLayouts = 1 << 13;
constexpr int64_t kMostCopiedBytes = 16 << 20;  // for a better layout, which the original may do without
constexpr int64_t kMostStepsPriced = 1 << 13;   // bounds the search for slices in a very long contraction

}  // namespace

Processor::Candidate Processor::cheapest(const Step& step, const Choice& choice) const {
  Candidate best = {Candidate::Whole, choice.cycles};
  if (step.has_addend) {
    if (forced_) return choice.row ? best : Candidate{Candidate::AfterAddend, 0};
    const AddendSteps apart(step);
    const double copying = price(apart.copy);
    const double cycles =
        copying + cheapest(apart.rest, choose(apart.rest, machine_, best.cycles - copying)).cycles;
    return cycles < best.cycles ? Candidate{Candidate::AfterAddend, cycles} : best;
  }
  // A forced kernel is tested on every symmetric step that it can halve.
  if (const double cycles = SymmetricTask::price(step, choice); cycles < (forced_ ? INFINITY : best.cycles))
    best = {Candidate::Symmetric, cycles};
  if (forced_) return best;
  if (const double cycles = price_as_convolution(step, machine_); cycles < best.cycles)
    best = {Candidate::AsConvolution, cycles};
  if (!outside_) return best;
  if (const double cycles = outside_->price(step); cycles < best.cycles) best = {Candidate::Outside, cycles};
  return best;
}

std::unique_ptr<const Task> Processor::compile(const Step& step) const {
  std::unique_ptr<const Task> task = compile_within(step, INFINITY);
  return step.check == RangeCheck::None ? std::move(task) : with_range_check(std::move(task), step, machine_);
}

std::unique_ptr<const Task> Processor::compile_within(const Step& step, double most) const {
  // Half of a symmetric step may be within what all of it is not.
  const Choice choice =
      forced_ ? force(*forced_, step, machine_) : choose(step, machine_, step.twins ? INFINITY : most);
  const Candidate best = cheapest(step, choice);
  if (best.cycles > most) return nullptr;
  std::unique_ptr<const Task> task;
  switch (best.way) {
    case Candidate::Symmetric: return std::make_unique<SymmetricTask>(step, machine_, choice);
    case Candidate::AfterAddend: {
      const AddendSteps apart(step);
      return std::make_unique<AddendTask>(step, Processor(machine_).compile(apart.copy),
                                          compile_within(apart.rest, INFINITY));
    }
    case Candidate::AsConvolution:
      task = as_convolution(std::make_unique<KernelTask>(step, machine_, choose(step, machine_)), step,
                            machine_);
      break;
    case Candidate::Outside: task = outside_->compile(step, best.cycles); break;
    default: task = std::make_unique<KernelTask>(step, machine_, choice);
  }
  return machine_.skips_zeros && !forced_ ? skipping_zeros(std::move(task), step, machine_) : std::move(task);
}

std::unique_ptr<const Task> Processor::compile_pass(Pass& pass) const {
  return std::make_unique<PassTask>(pass, machine_);
}

Pricing Processor::pricing() const { return {*this, kLeastProductsForLayouts, cost::kMemoryByte}; }

void Processor::arrange(Tree& tree) const {
  choose_layouts(tree, pricing());
  skip_conversions(tree, *this);
  if (forced_) return;
  join_short_rows(tree, *this);
  rearrange_inputs(tree, pricing(), kMostCopiedBytes);
  rearrange_result(tree, pricing(), kMostCopiedBytes);
}

std::map<int, Fusion> Processor::fuse(const Tree& tree, bool described) const {
  std::map<int, Fusion> fusions;
  if (forced_ || int(tree.nodes.size()) == tree.inputs + 1 || tree.nodes[tree.root].addend >= 0)
    return fusions;
  const std::vector<int> order = tree.order();
  std::vector<bool> absorbed(tree.nodes.size());
  int64_t priced = 0;
  for (auto node = order.rbegin(); node != order.rend() && priced < kMostStepsPriced; ++node) {
    const std::optional<FusedSteps> steps =
        absorbed[*node] ? std::nullopt : find_fused_steps(tree, *node, *this, priced);
    if (!steps) continue;
    for (int member : steps->members) absorbed[member] = true;
    Fusion& fusion = fusions[*node] = {steps->members, steps->inputs, nullptr, {}};
    fusion.task = std::make_unique<FusedTask>(tree, *steps, *this, described ? &fusion.rows : nullptr);
  }
  return fusions;
}

// Cycles to write it and read it back, beyond what they cost within L2.
double Processor::price_keeping(int64_t bytes) const {
  if (bytes <= machine_.caches.l2 / 2) return 0;
  return 2 * bytes * (bytes <= machine_.caches.l3 / 4 ? cost::kCachedByte : 2 * cost::kMemoryByte);
}

}  // namespace fasteinsum::cpu
