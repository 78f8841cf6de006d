// The machine's limits, for roofline.py: multiply-adds on registers alone, and reads that compute nothing.
#include <cstdint>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vector __attribute__((vector_size(kBytes), aligned(4)));
constexpr int kChains = kBytes == 16 ? 16 : 12;

// Returns the number of float32 operations done.
extern "C" double multiply_add(int64_t rounds, float seed, float* sink) {
  Vector chains[kChains];
  const Vector factor = Vector{} + seed;
#pragma GCC unroll 16
  for (int i = 0; i < kChains; ++i) chains[i] = factor + float(i);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 16
    for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + factor;
  }
#pragma GCC unroll 16
  for (int i = 0; i < kChains; ++i) *sink += chains[i][0];
  return 2.0 * rounds * kChains * (kBytes / sizeof(float));
}

// Reads in four streams, and returns the number of bytes read.
extern "C" double stream(const Vector* memory, int64_t bytes, int64_t rounds, float* sink) {
  Vector sums[4] = {};
  const int64_t quarter = bytes / kBytes / 4 - 9;  // so that the streams do not share cache sets
  for (int64_t round = 0; round < rounds; ++round) {
    for (int64_t at = 0; at < quarter; ++at) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) sums[i] += memory[i * quarter + at];
    }
  }
  *sink = (sums[0] + sums[1] + sums[2] + sums[3])[0];
  return 4.0 * rounds * quarter * kBytes;
}
