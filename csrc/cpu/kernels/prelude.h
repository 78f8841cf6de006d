// Everything that the kernels include from elsewhere. An instruction set's file includes this before its
// target pragma: an inline function compiled after it could be shared with callers on any processor.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/job.h"

#define FE_INLINE inline __attribute__((always_inline))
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
