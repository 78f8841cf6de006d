// NumPy's own BLAS: which one it is, its threads, and its product as a candidate beside our kernels.
#pragma once

#include "cpu/processor.h"
#include "engine/blas.h"

namespace fasteinsum::arrays {

Blas numpys_blas();

// Every limit that the user has set applies: torch's or OpenMP's, and that of NumPy's BLAS.
int thread_count();

// OpenBLAS's idle threads spin for a long while after each call, and would take the cores of any others. So
// they are given our work. Null for another BLAS, and under a CPU quota.
cpu::Pool threads_of_blas();

// Null unless it leads on some products. The caller holds the GIL.
const cpu::OutsideKernel* blas_as_kernel();

// Whether BLAS can read or write a matrix with these strides, in elements.
inline bool suits_blas(int64_t rows, int64_t row_stride, int64_t columns, int64_t column_stride) {
  if (rows == 1 || columns == 1) return (rows == 1 || row_stride > 0) && (columns == 1 || column_stride > 0);
  return (column_stride == 1 && row_stride >= columns) || (row_stride == 1 && column_stride >= rows);
}

}  // namespace fasteinsum::arrays
