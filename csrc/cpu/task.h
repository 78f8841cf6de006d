// Runs one step's kernel on as many threads as it can use.
#pragma once

#include "core/device.h"
#include "cpu/kernel.h"

namespace fasteinsum::cpu {

class KernelTask final : public Task {
 public:
  KernelTask(Step step, const Machine& machine, const Choice& choice, bool may_split_sum = true);

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override;
  StepReport report() const override;

 private:
  void plan_within_scratch(Step& step, Machine machine, const KernelRow& row);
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

// A step with an addend, for a kernel that takes none: a copy of it into the result, and the rest onto that.
struct AddendSteps {
  explicit AddendSteps(const Step& step);
  Step copy, rest;
};

class AddendTask final : public Task {
 public:
  AddendTask(const Step& step, std::unique_ptr<const Task> copy, std::unique_ptr<const Task> rest);

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override;
  StepReport report() const override { return rest_->report(); }

 private:
  std::unique_ptr<const Task> copy_, rest_;
  int addend_;  // its place among the operands
  bool is_scaled_;
};

// Plans and runs a copy, a conversion or a sum of one operand that is needed just once.
void run_unary(const Dims& dims, Element from, Element to, const void* source, void* target,
               const Machine& machine);

// A tensor times itself, as in a Gram matrix: computes half of the result, and mirrors it.
class SymmetricTask final : public Task {
 public:
  // Infinite unless the result is symmetric or Hermitian, and the chosen kernel can leave half of it out.
  static double price(const Step& step, const Choice& choice);
  SymmetricTask(const Step& step, const Machine& machine, const Choice& choice);

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override;
  StepReport report() const override;

 private:
  KernelTask half_;
  Pool pool_;
  int workers_;
  std::vector<Dim> batch_;
  int64_t side_, row_stride_, column_stride_;
  Element type_;
  bool is_hermitian_;
};

}  // namespace fasteinsum::cpu
