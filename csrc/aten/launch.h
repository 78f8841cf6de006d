// Runs one step through ATen, on views of the tensors that hold its operands and its result.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "aten/matmul_plan.h"

namespace fasteinsum::aten {

class Launch {
 public:
  Launch(const Step& step, const DeviceTraits& device);

  void run(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result) const;
  double cost() const { return cost_; }
  const StepReport& report() const { return report_; }

 private:
  void multiply_matrices(std::array<at::Tensor, 3> tensors) const;

  StepTypes types_;
  std::vector<Dim> dims_;  // the kept ones first, in the result's order, so that a view of it is contiguous
  int kept_;
  bool resolves_conjugates_;
  std::optional<MatmulPlan> matmul_;
  StepReport report_;
  double cost_;
};

}  // namespace fasteinsum::aten
