// The cost model's constants, in cycles of one core. They were fitted on AMD Zen 3 with AVX2, by timing
// every kernel on the same steps (bench/kernel_choice.py). Only their ratios matter.
#pragma once

#include <algorithm>

#include "cpu/machine.h"

namespace fasteinsum::cpu::cost {

// Moving one vector, or one lane of it.
constexpr double kLoad = 0.6;
constexpr double kWindow = 1.7;
constexpr double kReload = 0.4;  // more, for an operand that is read again and again but does not fit in L1
constexpr double kTranspose = 4;
constexpr double kGather = 1;
constexpr double kScatter = 2;
constexpr double kScatteredVector = 8;  // beyond its lanes
// A loop that takes each element from another cache line than the last pays this for one that is not in L1,
// and this much more for each byte that is not in L2, since the hardware cannot prefetch it.
constexpr double kJump = 1;
constexpr double kUnfetchedByte = 0.4;

// Streaming kernels.
constexpr double kScalarTerm = 1.1;
constexpr double kScalarOutput = 3;
constexpr double kDotRun = 1.5;
constexpr double kDotOutput = 5;
constexpr double kDotTile = 30;
constexpr double kLaneOutput = 2.5;
constexpr double kAdjacentShare = 0.8;  // of the lanes kernel's cycles, when its vectors are adjacent
constexpr double kPiece = 25;

// GEMM. The overheads, which decide where the sum is short, were fitted on Zen 4 with AVX-512.
constexpr double kGemmCall = 600;
constexpr double kGemmShare = 120;
constexpr double kTile = 80;  // aiming and storing it
constexpr double kIndex = 9;  // listing the offsets of a row, a column or a term
constexpr double kPack = 2;
constexpr double kNarrowedVector = 2;  // of a result in 16 bits
constexpr double kTileStore = 4;       // one piece of one row of a tile that cannot be stored directly

constexpr double kExponential = 10;  // of a vector, with what it takes to keep a running maximum
constexpr double kLogarithm = 25;
// Intel's matrix unit can multiply two tiles in 16 cycles. From L2, it cannot be fed at more than half that
// rate.
constexpr double kUnitProduct = 32;

// A byte that has to come from, or go to, the last cache or main memory.
constexpr double kCachedByte = 0.05;
constexpr double kMemoryByte = 0.2;

constexpr double kMultiplyAdd = 0.5;  // of vectors of floats

// Issue cycles of one vector multiply-add. Only AVX-512 has a 64-bit integer multiply.
constexpr double multiply_add(const Geometry& geometry, Element type) {
  if (type == Element::I64 && geometry.vector_bytes < kAvx512Geometry.vector_bytes) return 2.5;
  return is_integer(type) ? 0.7 : kMultiplyAdd;
}

// One vector term of a streaming kernel, given what its loads cost.
constexpr double vector_term(const Geometry& geometry, Element type, double loads) {
  const double widening = accumulator_of(type) == type ? 0 : 0.7;
  return std::max(loads + widening, is_complex(type) ? 2.0 : multiply_add(geometry, type));
}

// Rough costs of float32, by which Python shortlists paths before any step is planned.
namespace rough {
constexpr double kLanes = 8;
constexpr double kMatrixProduct = 0.6 / kLanes;  // a multiply-add, and its share of packing and storing
constexpr double kStreamedProduct = (2 * kLoad + 0.8) / kLanes;
constexpr double kCachedElement = 5 * kCachedByte;
constexpr double kUncachedElement = 7.5 * kMemoryByte;  // which is written and read again
constexpr double kCacheElements = 1 << 20;
}  // namespace rough

}  // namespace fasteinsum::cpu::cost
