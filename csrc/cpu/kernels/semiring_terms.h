// The two kernels for the derivatives of a semiring's steps. They have more than three tensors, and so are no
// steps.
#pragma once

#include <array>

#include "core/dims.h"
#include "cpu/machine.h"

namespace fasteinsum::cpu {

// A max-plus or min-plus product that also tells which term is the best: all that its derivatives need.
// All four tensors are contiguous, and all but the indices are float32 or float64.
struct BestTerms {
  Element type;
  bool is_greatest;
  const void* left;   // batch x rows x terms
  const void* right;  // batch x terms x columns
  void* values;       // batch x rows x columns
  // The first of the best terms, or one that is NaN. Where the value is the empty sum, it is `terms`.
  int64_t* indices;
  int64_t batch, rows, terms, columns;
};

void find_best_terms(const BestTerms& product, const Machine& machine);

// A sum over the terms of a product in log space, each weighted by its share of the result: what all the
// derivatives of such a product are made of.
// A batch of matrices of float32 or float64.
struct Matrices {
  const void* data;
  std::array<int64_t, 3> stride;
};

// result[i, j] = the sum over k of
//     left_weights[i, k] * right_weights[k, j] * exp(min(0, left[i, k] + right[k, j] + shift[i, j]))
// A term whose weights are zero is zero, even beside a NaN.
struct WeighedTerms {
  Element type;
  Matrices left, right, shift, left_weights, right_weights;
  // The one of the three summands that is minus the product's result. It cancels the others' rounded sum
  // exactly, if it is added last.
  Side added_last;
  void* result;  // contiguous
  int64_t batch, rows, terms, columns;
};

void weigh_terms(const WeighedTerms& sum, const Machine& machine);

}  // namespace fasteinsum::cpu
