// One pass of each_set.h. FE_X86_BITS is the width of the x86 intrinsics that may be used, or 0.
namespace fasteinsum::cpu {
namespace {
namespace FE_SET {

constexpr Geometry kGeometry = kInstructionSets[int(Isa::FE_SET)].geometry;

// Each header builds on those above it.
#include "cpu/simd/vector.h"

#include "cpu/simd/exponential.h"

#include "cpu/simd/rings.h"

#include "cpu/simd/formats.h"

#include "cpu/simd/store.h"

#include "cpu/simd/tile.h"

#include FE_LOOPS

}  // namespace FE_SET
}  // namespace
}  // namespace fasteinsum::cpu
#undef FE_SET
#undef FE_X86_BITS
