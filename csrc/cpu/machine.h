// What kernel choice and blocking know about the processor.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/element.h"
#include "cpu/workers.h"
#include "platform/processor.h"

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

// `Wide` is the AVX-512 geometry without its instructions, so that any processor can test 64-byte vectors.
enum class Isa { Portable, Avx2, Avx512, Wide };

struct InstructionSet {
  const char* name;
  Geometry geometry;
};

constexpr InstructionSet kInstructionSets[] = {
#ifdef __aarch64__  // NEON has 32 registers
    {"portable", {.vector_bytes = 16, .tile_rows = 5, .tile_vectors = 4, .permutes = false}},
#else
    {"portable", {.vector_bytes = 16, .tile_rows = 4, .tile_vectors = 2, .permutes = false}},
#endif
    {"avx2", {.vector_bytes = 32, .tile_rows = 6, .tile_vectors = 2, .permutes = true}},
    {"avx512", {.vector_bytes = 64, .tile_rows = 8, .tile_vectors = 3, .permutes = true}},
    {"wide", {.vector_bytes = 64, .tile_rows = 8, .tile_vectors = 3, .permutes = true}},
};
constexpr Geometry kAvx512Geometry = kInstructionSets[int(Isa::Avx512)].geometry;

using platform::Caches;

// What each worker adds to a call: the cache lines that hand it its share, and that report its end. An
// estimate.
constexpr double kCyclesOfWorker = 1000;
constexpr int64_t kMostScratch = 56 << 20;  // of a step, on all its threads together

struct Machine {
  Isa isa;
  Caches caches;
  int threads;
  Pool pool;
  bool pairs_bfloat16 = false;  // AVX-512 BF16 is there, and twice as fast as float32
  bool has_vnni = false;        // in AVX-512: narrow integers are multiplied and added in one instruction
  bool (*has_matrix_unit)() = nullptr;  // AMX, which is looked for only when a step could use it
  double cycles_per_thread = 9000;      // work that pays for waking one more thread (Zen 3)
  // After a library that works on one thread, operands lie in the caller's L2, and others have to fetch them.
  double cycles_per_shared_byte = 0;

  int64_t most_scratch = kMostScratch;
  double block_share = 1;    // of L2, that blocks are cut for
  bool skips_zeros = false;  // which takes memory that no plan counts, so never under a limit

  int workers_for(double cycles, double bytes = 0) const {
    const double sharing = std::min<double>(bytes, caches.l2) * cycles_per_shared_byte;
    // The caller waits for cycles / n + n * kCyclesOfWorker, which is least at the square root.
    const double worth =
        std::min((cycles - sharing) / cycles_per_thread, std::sqrt(cycles / kCyclesOfWorker));
    return std::clamp<double>(worth, 1, threads);
  }

  // Under a limit, fewer threads or smaller blocks cost less than slices would.
  void keep_to(int64_t memory_limit) {
    skips_zeros = memory_limit == INT64_MAX;
    most_scratch = std::min(most_scratch, memory_limit / 2);
  }
  const Geometry& geometry() const { return kInstructionSets[int(isa)].geometry; }
  Machine with_threads(int count) const {
    Machine machine = *this;
    machine.threads = count;
    return machine;
  }
};

}  // namespace fasteinsum::cpu
