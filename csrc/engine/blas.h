// What a vendor's BLAS takes for a stack of products on this processor. It is the one model both of the
// original's cost, and of a step that we hand to that BLAS.
#pragma once

#include "core/element.h"

namespace fasteinsum {

// Of matrices that BLAS can read as they lie.
struct Stack {
  Element type;
  double batch;
  int64_t m, k, n;

  double products() const { return batch * m * k * n; }
};

enum class Blas : uint8_t { Mkl, OpenBlas, Accelerate };

// In cycles of one core, on the scale of cpu/costs.h. torch has oneDNN beside its BLAS, for 16-bit floats.
double price_blas(Blas blas, const Stack& stack);

// Whether it is known to be faster than our kernels on such matrices, so that a step is worth handing to it.
bool blas_leads(Blas blas, const Stack& stack);

}  // namespace fasteinsum
