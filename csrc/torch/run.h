// Runs a plan's program, and finds the memory for it. This knows nothing of autograd.
#pragma once

#include "engine/planning.h"
#include "torch/binding.h"
#include "torch/tensors.h"

namespace fasteinsum {

// If the plan's steps leave the range of their dtype, this runs the original's instead. So with a plan that
// checks its range, the scaling must not read the result.
// Unless it `shows_steps`, torch's profiler does not hear of their FLOPs.
void run_into(const Plan& plan, at::TensorList operands, const at::Tensor& result,
              const Scaling* scaling = nullptr, bool shows_steps = true);
at::Tensor run(const Plan& plan, at::TensorList operands);

}  // namespace fasteinsum
