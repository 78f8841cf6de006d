#include "cpu/kernels/convolution/plan.h"

#define FE_LOOPS "cpu/kernels/convolution/loops.h"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {

ConvolutionLoops convolution_loops(const ConvolutionPlan& plan, Isa isa) {
  return FE_FOR_SET(isa, loops_for_convolution)(plan);
}

}  // namespace fasteinsum::cpu
