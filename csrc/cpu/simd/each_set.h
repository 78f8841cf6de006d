// Compiles the header that FE_LOOPS names once for each instruction set, in GCC and Clang vector extensions.
// FE_FOR_SET(isa, name) then gives one set's version of a function in it.
//
// Such a header has no include guard, and includes nothing from outside: an inline function that was first
// compiled under a target pragma could be shared with callers on any processor.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/kernel.h"
#include "cpu/sets.h"

#define FE_INLINE inline __attribute__((always_inline))
#define FE_INLINE_LAMBDA __attribute__((always_inline))
#define FE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define FE_UNROLL _Pragma("unroll")
#define FE_BEGIN_TARGET(features) \
  FE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FE_END_TARGET _Pragma("clang attribute pop")
#else
#define FE_UNROLL _Pragma("GCC unroll 32")
#define FE_BEGIN_TARGET(features) _Pragma("GCC push_options") FE_PRAGMA(GCC target(features))
#define FE_END_TARGET _Pragma("GCC pop_options")
#endif

#if FE_HAS(FE_PORTABLE)
#define FE_SET Portable
#define FE_X86_BITS 0
#include "cpu/simd/one_set.h"
#endif

#if FE_HAS(FE_AVX2)
FE_BEGIN_TARGET("avx2,fma,f16c")
#define FE_SET Avx2
#define FE_X86_BITS 256
#include "cpu/simd/one_set.h"
FE_END_TARGET
#endif

#if FE_HAS(FE_AVX512)
FE_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
#define FE_SET Avx512
#define FE_X86_BITS 512
#include "cpu/simd/one_set.h"
FE_END_TARGET
#endif

#if FE_HAS(FE_WIDE)
#define FE_SET Wide
#define FE_X86_BITS 0
#include "cpu/simd/one_set.h"
#endif

// A set that is not built is never chosen, but its name has to stand for something.
namespace fasteinsum::cpu {
namespace {
#if !FE_HAS(FE_PORTABLE) && FE_HAS(FE_AVX2)
namespace Portable = Avx2;
#elif !FE_HAS(FE_PORTABLE)
namespace Portable = Avx512;
#endif
#if !FE_HAS(FE_AVX2)
namespace Avx2 = Portable;
#endif
#if !FE_HAS(FE_AVX512)
namespace Avx512 = Portable;
#endif
#if !FE_HAS(FE_WIDE)
namespace Wide = Portable;
#endif
}  // namespace
}  // namespace fasteinsum::cpu

#define FE_FOR_SET(isa, name) std::array{Portable::name, Avx2::name, Avx512::name, Wide::name}[int(isa)]
