#ifdef __x86_64__
#include "cpu/kernels/prelude.h"

#define FE_X86_BITS 512
FE_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace fasteinsum::cpu {
namespace {
constexpr Geometry kGeometry = kAvx512Geometry;
#include "cpu/kernels/all.h"
}  // namespace
const InstructionSet kAvx512 = {"avx512", kGeometry, run};
}  // namespace fasteinsum::cpu
FE_END_TARGET
#endif
