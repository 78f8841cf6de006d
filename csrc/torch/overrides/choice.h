// Which products are worth taking from torch.
#pragma once

#include "engine/originals.h"
#include "engine/request.h"
#include "torch/tensors.h"

namespace fasteinsum {

// Of `left @ right`.
inline std::string_view equation_of_product(const at::Tensor& left, const at::Tensor& right) {
  if (right.dim() == 1) return "...j,j->...";
  if (left.dim() == 1) return "j,...jk->...k";
  return left.dim() == 2 && right.dim() == 2 ? "...ij,jk->...ik" : "...ij,...jk->...ik";
}

// The same from the operands' ranks, as the parser would read it.
std::shared_ptr<const Expression> expression_of_product(int left_rank, int right_rank);

// torch then hands float32 to oneDNN, which may multiply it as bfloat16 or TF32.
bool has_lowered_precision(at::ScalarType type);

// What a product comes with, beside its two operands.
struct Circumstances {
  Spelling spelling;
  const at::Tensor *addend = nullptr, *out = nullptr;
  bool is_scaled = false, is_in_place = false;
  bool has_backward = false;
  bool is_packed = false;  // torch has a copy of the right matrix that is ready for its BLAS
};

// Whether the product is valid, and may gain on torch. The decision then says how long its program may take.
bool may_gain_on_torch(Decision& decision, const at::Tensor& left, const at::Tensor& right,
                       const Circumstances& circumstances);

// The second half of the decision, for a caller that will not ask for the product's own program.
bool plan_gains(const Decision& decision, const at::Tensor& left, const at::Tensor& right, Spelling spelling);

// The first half for `(left * right).sum(axis)`, which has this many outputs and terms in each.
bool may_gain_on_sum(Decision& decision, const at::Tensor& left, const at::Tensor& right, double outputs,
                     int64_t terms);

}  // namespace fasteinsum
