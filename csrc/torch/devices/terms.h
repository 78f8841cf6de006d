// A semiring's terms by torch's operators, with no branch on the data. They are written out block by block.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "core/step.h"

namespace fasteinsum::aten {

constexpr int64_t kTermsInABlock = 1 << 22;

at::Scalar empty_sum(at::ScalarType type, Semiring semiring);
// An integer that stands for infinity becomes the wider type's.
at::Tensor widened(const at::Tensor& operand, at::ScalarType type, Semiring semiring);
// Integers are added as cpu/kernels/saturating.cpp adds them.
at::Tensor semiring_product(const at::Tensor& a, const at::Tensor& b, Semiring semiring);
at::Tensor semiring_sum(const at::Tensor& terms, at::IntArrayRef axes,
                        Semiring semiring);  // which keeps the axes

// The factors and the result have the same axes, and broadcast. Each element of the result has this many
// `terms`. `compute` gives the part of the result that belongs to a block of the factors.
void compute_in_blocks(at::TensorList factors, const at::Tensor& result, int64_t terms,
                       c10::function_ref<at::Tensor(at::TensorList)> compute);

}  // namespace fasteinsum::aten
