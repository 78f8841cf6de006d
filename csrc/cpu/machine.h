// What kernel choice and blocking know about the processor.
#pragma once

#include <cstdint>

#include "step/element.h"

namespace fasteinsum::cpu {

constexpr int64_t kLineBytes = 64;

// The widths that an instruction set's kernels are compiled for.
struct Geometry {
  int vector_bytes;
  int tile_rows;  // a GEMM register tile is tile_rows x tile_vectors vectors
  int tile_vectors;
  bool permutes;  // one instruction reorders a vector by indices known only at run time

  constexpr int64_t lanes(Element type) const { return vector_bytes / bytes_of(accumulator_of(type)); }
  constexpr bool has_window(Element type) const { return permutes && accumulator_of(type) == type; }
};

// Named because the kernel tests also build it without its instructions.
constexpr Geometry kAvx512Geometry = {
    .vector_bytes = 64, .tile_rows = 8, .tile_vectors = 3, .permutes = true};

struct Job;

struct InstructionSet {
  const char* name;
  Geometry geometry;
  void (*run)(const Job&);
};

extern const InstructionSet kPortable;
#ifdef __x86_64__
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;
#endif

struct Caches {
  int64_t l1, l2, l3;  // data cache bytes: the first two per core
};

Caches detect_caches();

struct Machine {
  const InstructionSet* isa;
  Caches caches;
  int threads;
  bool pairs_bfloat16 = false;      // AVX-512 BF16 is there, and twice as fast as float32
  double cycles_per_thread = 9000;  // work that pays for waking one more thread (Zen 3)

  const Geometry& geometry() const { return isa->geometry; }
};

}  // namespace fasteinsum::cpu
