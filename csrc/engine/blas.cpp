#include "engine/blas.h"

#include "cpu/costs.h"
#include "cpu/processor.h"
#include "engine/host.h"

namespace fasteinsum {
namespace {

using platform::Vendor;

// Measured on Skylake.
constexpr double kGoodShare = 0.85;  // of our time for the same matrices
constexpr double kLeadingMatrix = 1500, kLeadingByte = 0.1;
constexpr double kEdge = 24;  // a product costs as much as if its shortest side were longer by this
constexpr int64_t kLeastSide = 16, kLeastSideForASmallLead = 128;  // the rates say nothing of thinner ones
// From published figures, which docs/devices.md cites: on an M1, Accelerate does 1,340 GFLOP/s in float32 on
// any number of threads, since the cores of a cluster share one matrix unit. One core's NEON does about 100.
constexpr double kAppleProduct = 0.01;
constexpr int kCoresOfAppleUnit = 4;
constexpr int64_t kLeastAppleSide = 32;
constexpr double kUnknownShare = 0.25;  // of our time, so that Accelerate keeps what we know nothing about
// Measured on Zen 3.
constexpr double kPackedLeftByte = 0.3, kPackedRightByte = 0.11, kStoredByte = 0.17;
constexpr double kEmulatedProduct = 1.2;
// Measured on Zen 5: oneDNN, and MKL when it is forced onto its kernels for Intel.
constexpr double kPackedHalfByte = 0.3, kPackedRow = 10;
constexpr int64_t kPackedTerms = 4;
constexpr int64_t kLeastPackedVectors = 4, kMostThinHalves = 8;

// Cycles for each product of large matrices, and infinite where our kernels are as fast.
double leading_rate(Blas blas, Element type) {
  const platform::Features& has = platform::features();
  const bool is_wide = host_machine().isa == cpu::Isa::Avx512;
  if (blas == Blas::Accelerate && type >= Element::F32) {
    // An instruction of the unit does a quarter as many products in double precision.
    const double slower =
        (bytes_of(is_complex(type) ? real_of(type) : type) == 8 ? 4 : 1) * (is_complex(type) ? 4 : 1);
    return kAppleProduct * slower * std::min(host_threads(), kCoresOfAppleUnit);
  }
  if (blas != Blas::Mkl) return INFINITY;
  // oneDNN reaches about a quarter of the 512 products that the unit can do in a cycle.
  if (type == Element::BF16 && has.has_matrix_unit && is_wide) return 1.0 / 128;
  // MKL multiplies complex128 10 to 50% faster than we do (Zen 3, Skylake), but leaves AMD's AVX-512 unused.
  // On Intel's, it is a fifth faster in the other types too.
  if (type == Element::C128 && !(is_wide && has.vendor == Vendor::Amd)) return is_wide ? 0.21 : 0.42;
  if (type >= Element::F32 && is_wide && has.vendor == Vendor::Intel)
    return type == Element::F32 ? 0.026 : type == Element::F64 ? 0.055 : 0.1;
  return INFINITY;
}

// oneDNN takes bfloat16 only with AVX-512, and float16 only with its instructions for that type.
bool is_emulated(Element type) {
  const platform::Features& has = platform::features();
  const bool is_wide = host_machine().isa == cpu::Isa::Avx512;
  return has.has_avx2 && is_half(type) && !(is_wide && (type == Element::BF16 || has.has_float16));
}

double price_ours(const Stack& stack) {
  const auto [type, batch, m, k, n] = stack;
  Step step;
  step.element = {type, type, type};
  for (const Dim& dim : {Dim{n, {0, 1, 1}}, Dim{k, {1, n, 0}}, Dim{m, {k, 0, n}},
                         Dim{int64_t(batch), {m * k, k * n, m * n}}}) {
    if (dim.size > 1) step.dims.push_back(dim);
  }
  return cpu::Processor(host_machine().with_threads(1)).price(step);
}

// On AMD's processors MKL has no kernels for small or thin matrices, and packs every one. It also
// leaves their AVX-512 unused.
double price_packed(const Stack& stack) {
  const auto [type, batch, m, k, n] = stack;
  const cpu::Geometry geometry = cpu::kInstructionSets[int(cpu::Isa::Avx2)].geometry;
  const double product =
      cpu::cost::multiply_add(geometry, type) * (is_complex(type) ? 2 : 1) / geometry.lanes(type);
  const double moving = m * k * kPackedLeftByte + k * n * kPackedRightByte + m * n * kStoredByte;
  const double padded = double(m) * round_up(k, kPackedTerms) * round_up(n, n > 1 ? geometry.lanes(type) : 1);
  return batch * (padded * product + moving * bytes_of(type) + m * kPackedRow);
}

// A good BLAS reads a matrix in place against one vector. Against a few, it spends most of its time on
// packing.
double price_thin_packing(const Stack& stack) {
  const auto [type, batch, m, k, n] = stack;
  const double bytes = batch * k * std::max(m, n) * bytes_of(type);
  const int64_t vectors = std::min(m, n);
  if (bytes <= host_machine().caches.l2) return 0;
  if (!is_half(type)) return vectors >= kLeastPackedVectors ? bytes * kPackedRightByte : 0;
  return (vectors > 1 || batch > 1) && vectors <= kMostThinHalves ? bytes * kPackedHalfByte : 0;
}

}  // namespace

bool blas_leads(Blas blas, const Stack& stack) {
  const bool is_far_ahead = stack.type == Element::BF16 || stack.type == Element::C128;
  const int64_t least = blas == Blas::Accelerate ? kLeastAppleSide
                        : is_far_ahead           ? kLeastSide
                                                 : kLeastSideForASmallLead;
  return leading_rate(blas, stack.type) < INFINITY && std::min({stack.m, stack.k, stack.n}) >= least;
}

double price_blas(Blas blas, const Stack& stack) {
  const auto [type, batch, m, k, n] = stack;
  if (blas_leads(blas, stack)) {
    const double bytes = ((m + n) * k + m * n) * bytes_of(type);
    return stack.products() * leading_rate(blas, type) * (1 + kEdge / std::min({m, k, n})) +
           batch * (kLeadingMatrix + bytes * kLeadingByte);
  }
  if (blas == Blas::Accelerate) return kUnknownShare * price_ours(stack);
  if (is_emulated(type)) return stack.products() * kEmulatedProduct;
  const bool packs = blas == Blas::Mkl && platform::features().vendor == Vendor::Amd && !is_half(type);
  return std::max(kGoodShare * price_ours(stack) + (blas == Blas::Mkl ? price_thin_packing(stack) : 0),
                  packs ? price_packed(stack) : 0);
}

}  // namespace fasteinsum
