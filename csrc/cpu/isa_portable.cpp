#include "cpu/kernels/prelude.h"

#define FE_X86_BITS 0
namespace fasteinsum::cpu {
namespace {
#ifdef __aarch64__  // NEON has 32 registers
constexpr Geometry kGeometry = {.vector_bytes = 16, .tile_rows = 5, .tile_vectors = 4, .permutes = false};
#else
constexpr Geometry kGeometry = {.vector_bytes = 16, .tile_rows = 4, .tile_vectors = 2, .permutes = false};
#endif
#include "cpu/kernels/all.h"
}  // namespace
const InstructionSet kPortable = {"portable", kGeometry, run};
}  // namespace fasteinsum::cpu
