// The instruction sets that this build has loops for. The build may define FE_SETS to leave some out.
#pragma once

#include "cpu/machine.h"

// One bit for each Isa.
#define FE_PORTABLE 1
#define FE_AVX2 2
#define FE_AVX512 4
#define FE_WIDE 8

#ifdef __x86_64__
#define FE_USUAL (FE_PORTABLE | FE_AVX2 | FE_AVX512)
#else
#define FE_USUAL FE_PORTABLE
#endif

#ifndef FE_SETS
#define FE_SETS FE_USUAL
#endif
#define FE_HAS(set) ((FE_SETS) & (set))

namespace fasteinsum::cpu {

constexpr bool is_built(Isa isa) { return FE_HAS(1 << int(isa)); }

}  // namespace fasteinsum::cpu
