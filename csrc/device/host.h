// This process's processor and threads.
#pragma once

#include "core/step.h"
#include "cpu/machine.h"

namespace fasteinsum {

// With the instruction set that torch uses, and the calling thread's thread count.
cpu::Machine host_machine();

// Whether ATen reaches matrix hardware on this processor that our kernels do not, or a faster BLAS.
bool aten_leads_on(const Step& step);

// For just before a fork. GNU OpenMP waits for ever in a child whose parent had started its threads, and we
// start them for far smaller calls than torch does. Afterwards both processes start new ones on demand.
void end_idle_threads();

}  // namespace fasteinsum
