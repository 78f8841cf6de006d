// Finds steps that can run slice by slice, so that what they pass on never leaves the cache.
#pragma once

#include <optional>

#include "core/program.h"
#include "cpu/processor.h"

namespace fasteinsum::cpu {

struct FusedSteps {
  struct Cut {
    int label;
    int64_t extent;  // 1 for all but the last cut
  };
  std::vector<Cut> cuts;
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
  void list_kernels(std::vector<std::string>& names) const override { full_.list_kernels(names); }

 private:
  struct Cut {
    int64_t count;
    std::vector<int64_t> byte_strides;  // of each operand, and last of the result
  };

  void list_cuts(const Tree& tree, const FusedSteps& steps);
  void plan_totals(const Tree& tree, const Tree& slice, int root, const Processor& processor);
  void describe(std::vector<PlanRow>& rows) const;
  void run_slices(const Buffer* operands, const Buffer& result, Context context, Range slices) const;

  std::vector<Cut> cuts_;  // innermost first
  Program full_;
  std::optional<Program> last_;  // for a shorter slice at the end of the innermost cut
  std::unique_ptr<const Task> add_totals_;
  int64_t total_bytes_ = 0;  // of each thread
  Pool pool_;
  int64_t count_;
  int workers_;
};

}  // namespace fasteinsum::cpu
