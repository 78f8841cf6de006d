// What torch's bmm costs on this processor, in cycles of one core on the scale of cpu/costs.h.
#pragma once

#include "core/device.h"

namespace fasteinsum {

struct Stack {
  Element type;
  double batch;
  int64_t m, k, n;

  // Otherwise bmm runs a plain loop of its own, which takes any strides.
  bool goes_to_blas() const { return m * n * k >= 400 && !is_integer(type); }
};

// Of operands that it can read as they lie. `ours` prices our own kernels, which a good BLAS is measured
// against.
double price_bmm(const Stack& stack, const Device& ours);

}  // namespace fasteinsum
