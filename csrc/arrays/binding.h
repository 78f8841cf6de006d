// What planning needs to know about arrays.
#pragma once

#include "python/planner.h"

namespace fasteinsum::arrays {

const Binding& binding();

// Every limit that the user has set applies: torch's or OpenMP's, and that of NumPy's BLAS.
int thread_count();

}  // namespace fasteinsum::arrays
