#include <bit>

#include "cpu/kernels/indexed/plan.h"
#include "cpu/scratch.h"

#define FE_LOOPS "cpu/kernels/indexed/loops.h"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {

bool run_indexed_job(const IndexedJob& job, Isa isa) { return FE_FOR_SET(isa, run_indexed_sums)(job); }

bool run_gradients_job(const IndexedJob& job, int gradients, Isa isa) {
  return FE_FOR_SET(isa, run_gradient_sums)(job, gradients);
}

}  // namespace fasteinsum::cpu
