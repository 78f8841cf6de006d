// NumPy's own BLAS: which one it is, its threads, and its product as a candidate beside our kernels.
#pragma once

#include "cpu/processor.h"
#include "engine/originals.h"

namespace fasteinsum::arrays {

Blas numpys_blas();

// Every limit that the user has set applies: torch's or OpenMP's, and that of NumPy's BLAS.
int thread_count();

// OpenBLAS's idle threads spin for a long while after each call, and take the cores of any others.
bool blas_spins();

// Those threads as our own. Null under a CPU quota, and where the library hides its private function for
// that. Its public callback for other threads will not do, since that may be set only before its first call.
cpu::Pool threads_of_blas();

// Null unless it leads on some products, as it does on plain ones if its threads `may_be_spinning`. The
// caller holds the GIL.
const cpu::OutsideKernel* blas_as_kernel(bool may_be_spinning);

// Whether BLAS can read or write a matrix with these strides, in elements.
inline bool suits_blas(int64_t rows, int64_t row_stride, int64_t columns, int64_t column_stride) {
  if (rows == 1 || columns == 1) return (rows == 1 || row_stride > 0) && (columns == 1 || column_stride > 0);
  return (column_stride == 1 && row_stride >= columns) || (row_stride == 1 && column_stride >= rows);
}

}  // namespace fasteinsum::arrays
