// Shows torch's profiler the work of a plan.
#pragma once

#include <ATen/record_function.h>

#include "core/plan.h"
#include "torch/tensors.h"

namespace fasteinsum {

// The equation, and each operand on its own, since the profiler gives no shapes for a list.
std::vector<c10::IValue> profiled_inputs(std::string_view equation, at::TensorList operands);

// The profiler counts FLOPs only for operators that it knows by name. So while our kernels run, this reports
// each pairwise step as the bmm or mul that it stands for. The last of them gets the time of all.
class ProfiledSteps {
 public:
  ProfiledSteps(const Plan& plan, at::TensorList operands);

 private:
  std::optional<at::RecordFunction> last_;
  std::optional<at::DisableRecordFunctionGuard> nothing_else_;  // or a step that ATen runs would count twice
};

}  // namespace fasteinsum
