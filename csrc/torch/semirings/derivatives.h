// The operators of torch/semirings/operators.h under autograd and forward mode. Their derivatives are made of
// the same operators, so any order of them works, and none builds the tensor of all terms.
#pragma once

#include "torch/semirings/operators.h"

namespace fasteinsum::semirings {

at::Tensor product_with_derivatives(const at::Tensor& a, const at::Tensor& b, Semiring semiring);
std::tuple<at::Tensor, at::Tensor> best_with_derivatives(const at::Tensor& a, const at::Tensor& b,
                                                         Semiring semiring);
at::Tensor weighing_with_derivatives(const Weighing& sum);

}  // namespace fasteinsum::semirings
