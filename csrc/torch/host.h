// torch's threads and instruction set.
#pragma once

#include "cpu/machine.h"

namespace fasteinsum {

// Makes the engine use them. False if this build has no kernels for that set.
bool adopt_torchs_settings();

cpu::Machine on_torchs_threads(cpu::Machine machine);

// For just before a fork. GNU OpenMP waits for ever in a child whose parent had started its threads, and we
// start them for far smaller calls than torch does. Afterwards both processes start new ones on demand.
void end_idle_threads();

}  // namespace fasteinsum
