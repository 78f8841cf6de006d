// Runs one step's kernel on as many threads as it can use.
#pragma once

#include "core/device.h"
#include "cpu/table.h"

namespace fasteinsum::cpu {

class KernelTask final : public Task {
 public:
  KernelTask(Step step, const Machine& machine, const Choice& choice, bool may_split_sum = true);

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override;
  StepReport report() const override;

 private:
  bool should_split_sum(const Step& step) const;
  void split_sum(const Machine& machine);
  void run_share(Job job) const;

  std::unique_ptr<const Kernel> kernel_;
  StepTypes types_;
  Pool pool_;
  bool is_empty_sum_, is_copy_;
  int workers_;
  int64_t grains_, outputs_;
  // With too few outputs to share, each worker sums a range into a result of its own, and
  // this task adds those in a fixed order.
  std::unique_ptr<const KernelTask> combine_;
};

}  // namespace fasteinsum::cpu
