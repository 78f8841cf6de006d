#include "cpu/kernels/attention/plan.h"

#define FE_LOOPS "cpu/kernels/attention/loops.h"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {

AttentionLoops attention_loops(const AttentionPlan& plan, Isa isa) {
  return FE_FOR_SET(isa, loops_for_attention)(plan);
}

}  // namespace fasteinsum::cpu
