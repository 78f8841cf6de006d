// The CPU as a device.
#pragma once

#include "core/layouts.h"
#include "cpu/kernel.h"

namespace fasteinsum::cpu {

// Another library's way to run some steps on this processor, such as its BLAS.
struct OutsideKernel {
  double (*price)(const Step&);  // in cycles of one core, copies included; infinite if it cannot run the step
  std::unique_ptr<const Task> (*compile)(const Step&, double cycles);
};

class Processor : public Device {
 public:
  // A `forced` kernel runs every step of the tree as it was grown, or compiling throws.
  explicit Processor(const Machine& machine, const KernelRow* forced = nullptr,
                     const OutsideKernel* outside = nullptr)
      : machine_(machine), forced_(forced), outside_(outside) {}

  double price(const Step& step) const override { return cheapest(step, choose(step, machine_)).cycles; }
  std::unique_ptr<const Task> compile(const Step& step) const override;
  std::unique_ptr<const Task> compile_within(const Step& step, double most) const override;
  std::unique_ptr<const Task> compile_pass(Pass& pass) const override;
  bool is_addressed() const override { return true; }
  void arrange(Tree& tree) const override;
  std::map<int, Fusion> fuse(const Tree& tree, bool described) const override;
  double price_keeping(int64_t bytes) const override;

  const Machine& machine() const { return machine_; }
  Pricing pricing() const;

 private:
  struct Candidate {
    enum { Whole, Symmetric, AsConvolution, Outside, AfterAddend } way;
    double cycles;
  };
  Candidate cheapest(const Step& step, const Choice& choice) const;

  Machine machine_;
  const KernelRow* forced_;
  const OutsideKernel* outside_;
};

}  // namespace fasteinsum::cpu
