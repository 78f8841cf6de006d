// The engine as the operator fasteinsum::einsum, which torch.func, forward mode and torch.compile can see.
#pragma once

#include <ATen/core/Tensor.h>

namespace fasteinsum {

// The result's first `mapped` axes are vmap's. It is never a view, so one operand needs a sum.
at::Tensor call_operator(std::string_view equation, at::TensorList operands, int64_t mapped = 0);

}  // namespace fasteinsum
