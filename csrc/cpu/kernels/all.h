// The kernels, from one source for every instruction set. A file includes this inside an anonymous
// namespace, after it has defined kGeometry and FE_X86_BITS (0 for no x86 intrinsics).
#pragma once

#include "cpu/kernels/vector.h"
// Each header builds on those above it.
#include "cpu/kernels/rings.h"

#include "cpu/kernels/formats.h"
#include "cpu/kernels/sink.h"

#include "cpu/kernels/stream_loops.h"

#include "cpu/kernels/stream.h"

#include "cpu/kernels/pack.h"
#include "cpu/kernels/pairs.h"
#include "cpu/kernels/tile.h"

#include "cpu/kernels/lookahead.h"

#include "cpu/kernels/gemm.h"

void run(const Job& job) {
  job.gemm ? with_element<Gemm>(job.types.element[kLeft], job)
           : with_element<Stream>(job.types.element[kLeft], job);
}
