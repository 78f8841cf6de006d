// What the kernels for permuted copies share.
#pragma once

#include "cpu/kernel.h"

namespace fasteinsum::cpu {

// Whether a step only moves bytes, and both tensors have a contiguous dimension.
inline bool only_moves(const Step& step, const Census& census) {
  return step.unary && census.summed == 0 && step.element[kLeft] == step.element[kResult] &&
         step.repeats.once() && !step.scaled && !step.adds_to_zero && !step.conjugated[kLeft] &&
         !has_negative_stride(step.dims, kLeft) && !has_negative_stride(step.dims, kResult) &&
         least_stride(step.dims, kLeft) == 1 && least_stride(step.dims, kResult) == 1;
}

}  // namespace fasteinsum::cpu
