// The cores that this process was given.
#pragma once

#include <sched.h>

namespace fasteinsum::cpu {

#ifdef __linux__
cpu_set_t usable_cores();
#endif

int count_usable_cores();

}  // namespace fasteinsum::cpu
