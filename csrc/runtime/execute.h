// Runs a call's plan with everything that torch would add: views, autocast, autograd and out=.
#pragma once

#include "runtime/plan.h"

namespace fasteinsum {

using Tensors = c10::SmallVector<at::Tensor, 6>;

// On some devices autocast lowers every operand of an einsum, and this does so. On the others it lowers
// the operands of each matrix product, and this returns the type to lower them to.
std::optional<at::ScalarType> apply_autocast(Tensors& operands);

at::Tensor view_of(const Plan& plan, const at::Tensor& operand);

// For a plan made with Request::stepwise.
at::Tensor run_stepwise(const Plan& plan, Tensors operands, const Request& request,
                        std::optional<at::ScalarType> lowered);

// Returns false, having done nothing, if the result has to be made apart and copied.
bool try_run_into(const Plan& plan, at::TensorList operands, const at::Tensor& out);

}  // namespace fasteinsum
