// The CPU as a device.
#pragma once

#include "core/layouts.h"
#include "cpu/table.h"

namespace fasteinsum::cpu {

class Processor : public Device {
 public:
  // A `forced` kernel runs every step of the tree as it was grown, or compiling throws.
  explicit Processor(const Machine& machine, const KernelRow* forced = nullptr)
      : machine_(machine), forced_(forced) {}

  double price(const Step& step) const override { return choose(step, machine_).cycles; }
  std::unique_ptr<const Task> compile(const Step& step) const override;
  bool is_addressed() const override { return true; }
  void arrange(Tree& tree) const override;
  std::map<int, Fusion> fuse(const Tree& tree, bool described) const override;
  double price_keeping(int64_t bytes) const override;

  const Machine& machine() const { return machine_; }
  Pricing pricing() const;

 private:
  Machine machine_;
  const KernelRow* forced_;
};

}  // namespace fasteinsum::cpu
