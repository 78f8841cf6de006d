// Which of its loops NumPy would run for a product, and so how long ours may take.
#pragma once

#include "arrays/blas.h"
#include "arrays/products.h"

namespace fasteinsum::arrays {

// The matrices that NumPy sees in a product's operands. A vector has one row or one column.
struct Matrices {
  Matrices(const Product& product, PyArrayObject* a, PyArrayObject* b);

  int left_axes, right_axes;
  int64_t m = 1, k = 1, n = 1;
  double batch = 1;
  bool is_valid = true;
  bool left_suits_blas = true, right_suits_blas = true;
  bool left_runs_along_sum = true, right_runs_along_sum = true;
};

struct Estimate {
  double most_cycles;  // that we may take, for a clear gain
  bool wakes_blas;
};

Estimate estimate(const Product& product, const Matrices& matrices, PyArrayObject* a, PyArrayObject* b);

// For a tensordot, with its copies. Infinite unless NumPy's BLAS is known to be faster than our kernels.
double cycles_of_leading_blas(const Expression& expression, PyArrayObject* a, PyArrayObject* b);

// For that, dot has a way of its own, with other signs of zeros, and with no NaN from zero times infinity.
inline bool scales_by_one_number(PyArrayObject* a, PyArrayObject* b) {
  return PyArray_SIZE(a) == 1 || PyArray_SIZE(b) == 1;
}

}  // namespace fasteinsum::arrays
