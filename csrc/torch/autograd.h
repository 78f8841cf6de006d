// One differentiable step. Its derivatives are steps of the same kind, so any order of them works.
#pragma once

#include "torch/run.h"

namespace fasteinsum {

// Each of these takes one or two operands, neither with a repeated label.

at::Tensor contract(const Expression& expression, at::TensorList operands, const Request& request);

// Gives a result that was computed below autograd its history and its tangent.
at::Tensor differentiate(const Expression& expression, at::TensorList operands, const at::Tensor& result);

}  // namespace fasteinsum
