// ATen as a candidate beside our CPU kernels, for the products on which it reaches a faster BLAS or matrix
// hardware.
#pragma once

#include "cpu/processor.h"

namespace fasteinsum::aten {

extern const cpu::OutsideKernel kOnCpu;

}  // namespace fasteinsum::aten
