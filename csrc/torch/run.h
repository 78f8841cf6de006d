// Runs a plan's program, and finds the memory for it. This knows nothing of autograd.
#pragma once

#include "torch/planning.h"
#include "torch/tensors.h"

namespace fasteinsum {

// For a program that takes addresses.
void run_at(const Program& program, const Buffer* operands, const Buffer& result, const Scaling* scaling);

void run_into(const Plan& plan, at::TensorList operands, const at::Tensor& result,
              const Scaling* scaling = nullptr);
at::Tensor run(const Plan& plan, at::TensorList operands);

}  // namespace fasteinsum
