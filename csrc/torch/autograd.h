// One differentiable step. Its gradients are steps of the same kind, so derivatives of any order work.
#pragma once

#include "torch/run.h"

namespace fasteinsum {

// One or two plain operands, neither with a repeated label.
at::Tensor contract(const Expression& expression, at::TensorList operands, const Request& request);

}  // namespace fasteinsum
