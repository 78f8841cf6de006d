// The three operators that steps in a semiring and their derivatives are made of. Each takes batches of
// matrices of one type, `a` with rows and terms and `b` with terms and columns, and gives a batch with rows
// and columns.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/step.h"

namespace fasteinsum::semirings {

at::Tensor product(const at::Tensor& a, const at::Tensor& b, Semiring semiring);

// For each result of a max-plus product, the first of its greatest terms.
at::Tensor best_terms(const at::Tensor& a, const at::Tensor& b);

// As cpu/weigh_terms.h defines it.
struct Weighing {
  at::Tensor a, b, c, u, v;
  int64_t last;
};
at::Tensor weigh_terms(const Weighing& sum);

at::Scalar empty_sum(at::ScalarType type, Semiring semiring);
at::Tensor without_gradient_where_empty(const at::Tensor& result, Semiring semiring);

}  // namespace fasteinsum::semirings
