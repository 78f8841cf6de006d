// Runs several steps slice by slice. Each thread takes whole slices through all of them.
//
// If the slices cut a sum, each thread adds a fixed range of them to a total of its own, and the totals are
// added in a fixed order.
#pragma once

#include "core/program.h"
#include "cpu/fusion.h"

namespace fasteinsum::cpu {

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
