// Runs one dense stage, so that autograd and the transforms can see it.
#pragma once

#include "torch/autograd/record.h"
#include "torch/compat/saving.h"
#include "torch/run.h"

namespace fasteinsum {

// In these two, no operand has a repeated label.

// With three or more operands, the request has the original's path. Without `saving`, they are saved as they
// are.
at::Tensor contract(const Expression& expression, at::TensorList operands, Request request,
                    std::span<const Saving> saving = {});

// Gives a result that was computed below autograd its history and its tangent.
at::Tensor differentiate(const Expression& expression, PathSpan path, at::TensorList operands,
                         const at::Tensor& result, int mapped);

// torch's own, past the dispatcher and along this path.
at::Tensor torchs_einsum(std::string_view equation, at::TensorList operands, PathSpan path);

}  // namespace fasteinsum
