#ifdef __x86_64__
#include "cpu/kernels/prelude.h"

#define FE_X86_BITS 256
FE_BEGIN_TARGET("avx2,fma,f16c")
namespace fasteinsum::cpu {
namespace {
constexpr Geometry kGeometry = {.vector_bytes = 32, .tile_rows = 6, .tile_vectors = 2, .permutes = true};
#include "cpu/kernels/all.h"
}  // namespace
const InstructionSet kAvx2 = {"avx2", kGeometry, run};
}  // namespace fasteinsum::cpu
FE_END_TARGET
#endif
