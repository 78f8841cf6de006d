// The engine as the operator fasteinsum::einsum, which torch.func, forward mode and torch.compile can see.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/expression.h"

namespace fasteinsum {

// The result's first `mapped` axes are vmap's. It is never a view, so one operand needs a sum. The `path` is
// torch's for one sample, if there are three or more operands and torch has one. Their result has torch's
// strides, unless it is to be `contiguous`.
at::Tensor call_operator(std::string_view equation, at::TensorList operands, int64_t mapped = 0,
                         PathSpan path = {}, bool contiguous = false);

}  // namespace fasteinsum
