#include "torch/matmul/blas.h"

#include <ATen/Context.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/costs.h"
#include "engine/host.h"

namespace fasteinsum {
namespace {

// Measured on Skylake.
constexpr double kBlasMatrix = 200, kLoopedMatrix = 2500;  // each of a batch, with MKL and without
constexpr double kBlasShare = 0.85;                        // of our time for the same, contiguous matrices
constexpr double kPlainOutput = 4, kPlainProduct = 3;      // in bmm's own loop
// Measured on Zen 3.
constexpr double kPackedLeftByte = 0.3, kPackedRightByte = 0.11, kStoredByte = 0.17;
constexpr double kEmulatedProduct = 1.2;

// On AMD's processors MKL has no kernels for small or thin matrices, and packs every one.
bool packs_every_matrix() {
#ifdef __x86_64__
  return at::hasMKL() && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// oneDNN takes bfloat16 only with AVX-512, and float16 only with its instructions for that type.
bool is_emulated([[maybe_unused]] Element type) {
#ifdef __x86_64__
  unsigned a = 0, b = 0, c = 0, d = 0;
  static const bool kHasFloat16 = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 23 & 1);
  return (type == Element::BF16 && !__builtin_cpu_supports("avx512f")) ||
         (type == Element::F16 && !kHasFloat16);
#else
  return false;
#endif
}

double price_like_ours(const Stack& stack, const Device& ours) {
  const auto [type, batch, m, k, n] = stack;
  Step step;
  step.element = {type, type, type};
  for (const Dim& dim : {Dim{n, {0, 1, 1}}, Dim{k, {1, n, 0}}, Dim{m, {k, 0, n}},
                         Dim{int64_t(batch), {m * k, k * n, m * n}}}) {
    if (dim.size > 1) step.dims.push_back(dim);
  }
  return kBlasShare * ours.price(step);
}

double price_packed_matrix(const Stack& stack) {
  const auto [type, batch, m, k, n] = stack;
  const cpu::Geometry geometry = host_machine().geometry();
  const double product =
      cpu::cost::multiply_add(geometry, type) * (is_complex(type) ? 2 : 1) / geometry.lanes(type);
  const double moving = m * k * kPackedLeftByte + k * n * kPackedRightByte + m * n * kStoredByte;
  return m * n * k * product + moving * bytes_of(type);
}

}  // namespace

double price_bmm(const Stack& stack, const Device& ours) {
  const double outputs = stack.batch * stack.m * stack.n;
  if (!stack.goes_to_blas()) return outputs * (kPlainOutput + stack.k * kPlainProduct);
  if (is_emulated(stack.type)) return outputs * stack.k * kEmulatedProduct + stack.batch * kLoopedMatrix;
  const bool is_packed = packs_every_matrix() && !is_half(stack.type);
  const double multiplying =
      std::max(price_like_ours(stack, ours), is_packed ? stack.batch * price_packed_matrix(stack) : 0);
  return multiplying + stack.batch * (at::hasMKL() ? kBlasMatrix : kLoopedMatrix);
}

}  // namespace fasteinsum
