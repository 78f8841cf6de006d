// The AVX-512 geometry without its instructions, so that any processor can test 64-byte vectors.
#include "cpu/kernels/prelude.h"

#define FE_X86_BITS 0
namespace fasteinsum::cpu {
namespace {
constexpr Geometry kGeometry = kAvx512Geometry;
#include "cpu/kernels/all.h"
}  // namespace
extern const InstructionSet kWide = {"avx512 geometry", kGeometry, run};
}  // namespace fasteinsum::cpu
