// Runs one step through ATen, on views of the tensors that hold its operands and its result.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "core/device.h"
#include "core/layouts.h"
#include "cpu/processor.h"
#include "engine/originals.h"
#include "torch/devices/matmul_plan.h"

namespace fasteinsum::aten {

// A buffer's object is an at::Tensor. Without one, its address is in the CPU's memory.
class Launch : public Task {
 public:
  Launch(const Step& step, const DeviceTraits& device);

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override;
  StepReport report() const override { return report_; }

  int64_t parts = 1;  // of each product, between which Ctrl-C can end it

 private:
  // result = alpha * sum + beta * result
  struct Factors {
    at::Scalar alpha, beta;

    bool reads() const { return !beta.equal(0); }
    void scale(const at::Tensor& sum) const;
    const at::Tensor& scale_old(const at::Tensor& result) const;
    void store(const at::Tensor& sum, const at::Tensor& result) const;
  };

  at::Tensor tensor_at(const Buffer& buffer, Side side) const;
  void run(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result, const Factors& factors,
           const Context& context) const;
  void run_in_semiring(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result) const;
  void multiply_matrices(std::array<at::Tensor, 3> tensors, const Factors& factors,
                         const Context& context) const;
  void multiply_in_parts(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c,
                         const Context& context) const;

  StepTypes types_;
  std::vector<Dim> dims_;  // the kept ones first, in the result's order, so that a view of it is contiguous
  int kept_;
  bool resolves_conjugates_, avoids_zero_beta_, avoids_offsets_;
  std::optional<MatmulPlan> matmul_;
  StepReport report_;
};

// ATen as a device, for tensors on any hardware. A dense step only launches kernels, and never synchronises.
class Library : public Device {
 public:
  explicit Library(const DeviceTraits& traits) : traits_(traits) {}

  double price(const Step& step) const override {
    // A copy counts for more than its time, so that a layout that avoids one wins.
    constexpr double kCopiedByte = 8;
    const Launch launch(step, traits_);
    return launch.cycles + kCopiedByte * launch.report().copied_bytes;
  }
  std::unique_ptr<const Task> compile(const Step& step) const override {
    return std::make_unique<Launch>(step, traits_);
  }
  std::unique_ptr<const Task> compile_pass(Pass& pass) const override;  // in gathers.cpp
  bool is_addressed() const override { return false; }
  void arrange(Tree& tree) const override { choose_layouts(tree, {*this, 0, 1}); }

 private:
  DeviceTraits traits_;
};

Blas torchs_blas();

// ATen as a candidate beside our CPU kernels, for the products on which it reaches a faster BLAS or matrix
// hardware.
extern const cpu::OutsideKernel kOnCpu;

}  // namespace fasteinsum::aten
