// ATen as a candidate beside our CPU kernels, for the products on which it reaches a faster BLAS or matrix
// hardware.
#pragma once

#include "cpu/processor.h"

namespace fasteinsum::aten {

extern const cpu::OutsideKernel kOnCpu;

// Whether it has run a step for this thread since the last time that this was asked.
bool has_run_on_cpu();

}  // namespace fasteinsum::aten
