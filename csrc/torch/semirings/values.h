// Computes the operators of torch/semirings/operators.h: on our kernels, or else block by block from torch's
// operators, with no branch on the data.
#pragma once

#include "torch/semirings/operators.h"

namespace fasteinsum::semirings {

at::Tensor compute_product(const at::Tensor& a, const at::Tensor& b, Semiring semiring);
std::tuple<at::Tensor, at::Tensor> compute_best_terms(const at::Tensor& a, const at::Tensor& b,
                                                      Semiring semiring);
at::Tensor compute_weighing(const Weighing& sum);

// The gradients of a product in log space share their exponentials. This gives them at once, if it can.
std::optional<std::array<at::Tensor, 2>> try_both_gradients(const Weighing& terms,
                                                            const at::Tensor& cotangent);

}  // namespace fasteinsum::semirings
