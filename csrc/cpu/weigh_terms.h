// A sum over the terms of a product in log space, each weighted by its share of the result: what all the
// derivatives of such a product are made of.
#pragma once

#include <array>

#include "cpu/machine.h"

namespace fasteinsum::cpu {

// A batch of matrices of float32 or float64.
struct Matrices {
  const void* data;
  std::array<int64_t, 3> stride;
};

// result[i, j] = the sum over k of  u[i, k] * v[k, j] * exp(min(0, a[i, k] + b[k, j] + c[i, j]))
// A term whose weights are zero is zero, even beside a NaN.
struct WeighedTerms {
  Element type;
  Matrices a, b, c, u, v;
  int last;      // which of a, b and c is added last. That one cancels the others' rounded sum exactly.
  void* result;  // contiguous
  int64_t batch, rows, terms, columns;
};

void weigh_terms(const WeighedTerms& sum, const Machine& machine);

}  // namespace fasteinsum::cpu
