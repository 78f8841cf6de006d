// Which batched products are worth taking from torch.
#pragma once

#include "engine/request.h"
#include "torch/tensors.h"

namespace fasteinsum {

// Of `left @ right`, where the right operand is a stack of matrices.
inline std::string_view matmul_equation(const at::Tensor& left) {
  return left.dim() == 1 ? "j,...jk->...k" : "...ij,...jk->...ik";
}

// Whether the product is valid, and the cost models promise a clear gain. Only shapes, strides and dtypes
// count.
bool gains_on_torch(const at::Tensor& left, const at::Tensor& right, Spelling spelling, bool with_backward);

}  // namespace fasteinsum
