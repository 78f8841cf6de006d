// One differentiable step. Its derivatives are steps of the same kind, so any order of them works.
#pragma once

#include "torch/run.h"
#include "torch/saving.h"

namespace fasteinsum {

// Each of these takes one or two operands, neither with a repeated label.

at::Tensor contract(const Expression& expression, at::TensorList operands, Request request,
                    std::array<Saving, 2> saving = {Saving::AsItIs, Saving::AsItIs});

// Gives a result that was computed below autograd its history and its tangent.
at::Tensor differentiate(const Expression& expression, at::TensorList operands, const at::Tensor& result,
                         bool is_mapped);

}  // namespace fasteinsum
