// Which products are worth taking from torch.
#pragma once

#include "engine/request.h"
#include "torch/tensors.h"

namespace fasteinsum {

// Of `left @ right`. Not both are vectors.
inline std::string_view equation_of_product(const at::Tensor& left, const at::Tensor& right) {
  if (right.dim() == 1) return "...j,j->...";
  if (left.dim() == 1) return "j,...jk->...k";
  return left.dim() == 2 && right.dim() == 2 ? "...ij,jk->...ik" : "...ij,...jk->...ik";
}

// The same from the operands' ranks, as the parser would read it.
Expression expression_of_product(int left_rank, int right_rank);

// Whether the product is valid, and the cost models promise a clear gain. Only shapes, strides and dtypes
// count.
bool gains_on_torch(const at::Tensor& left, const at::Tensor& right, Spelling spelling, bool with_backward);

}  // namespace fasteinsum
