#include "cpu/kernels/gemm/plan.h"

#define FE_LOOPS "cpu/kernels/gemm/loops.h"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {

void (*gemm_loops(Isa isa))(const GemmPlan&, const Job&) { return FE_FOR_SET(isa, run_gemm); }

}  // namespace fasteinsum::cpu
