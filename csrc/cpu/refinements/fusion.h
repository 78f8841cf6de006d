// Finds steps that can run slice by slice, so that what they pass on never leaves the cache.
#pragma once

#include <optional>

#include "core/slices.h"
#include "cpu/processor.h"

namespace fasteinsum::cpu {

struct FusedSteps {
  std::vector<Cut> cuts;     // outermost first. All but the last have an extent of 1.
  std::vector<int> members;  // the nodes that are computed in slices
  std::vector<int> inputs;   // the nodes that they read whole
  bool cut_a_sum = false;    // the first member sums every cut label. Otherwise it keeps them all.

  int64_t count(const Tree& tree) const;
  // The members as a tree of their own, for a slice with this extent along the last cut.
  Tree slice(const Tree& tree, int64_t last_extent, const Processor& processor) const;
};

// Adds to `priced` the number of steps that it looked at.
std::optional<FusedSteps> find_fused_steps(const Tree& tree, int root, const Processor& processor,
                                           int64_t& priced);

// Runs several steps slice by slice. Each thread takes whole slices through all of them.
//
// If the slices cut a sum, each thread adds a fixed range of them to a total of its own, and the totals are
// added in a fixed order.
class FusedTask final : public Task {
 public:
  FusedTask(const Tree& tree, const FusedSteps& steps, const Processor& processor,
            std::vector<PlanRow>* rows);

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override;
  void list_kernels(std::vector<std::string>& names) const override {
    slices_.programs(0).slice.list_kernels(names);
  }

 private:
  void plan_totals(const Tree& tree, int root, const Processor& processor);
  void describe(std::vector<PlanRow>& rows) const;
  void run_slices(const Buffer* operands, const Buffer& result, const Context& context, Range slices) const;

  Slices slices_;
  std::unique_ptr<const Task> add_totals_;
  int64_t total_bytes_ = 0;  // of each thread
  Pool pool_;
  int64_t count_;
  int workers_;
};

}  // namespace fasteinsum::cpu
