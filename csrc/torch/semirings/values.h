// Computes the operators of torch/semirings/operators.h: on our kernels, or else block by block from torch's
// operators, with no branch on the data.
#pragma once

#include "torch/semirings/operators.h"

namespace fasteinsum::semirings {

at::Tensor compute_product(const at::Tensor& a, const at::Tensor& b, Semiring semiring);
at::Tensor compute_best_terms(const at::Tensor& a, const at::Tensor& b);
at::Tensor compute_weighing(const Weighing& sum);

}  // namespace fasteinsum::semirings
