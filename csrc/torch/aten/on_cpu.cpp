#include "torch/aten/on_cpu.h"

#include <ATen/Context.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "engine/host.h"
#include "torch/aten/launch.h"

namespace fasteinsum::aten {
namespace {

// In cycles of one core.
constexpr double kCall = 20e3, kMatrix = 1500, kCopiedByte = 0.6, kReadByte = 0.1;
constexpr double kEdge = 24;  // a product costs as much as if its shortest side were longer by this
constexpr int64_t kLeastSide = 16, kLeastSideForASmallLead = 128;  // the rates say nothing of thinner ones
constexpr double kCyclesOfPart = 5e8;        // on each thread, for which Ctrl-C has to wait
constexpr int64_t kLeastProducts = 1 << 20;  // below which the call alone costs more than could be saved

// Cycles for each product of large matrices, and infinite where our kernels are as fast.
double cycles_per_product([[maybe_unused]] Element type) {
#if defined(__x86_64__)
  const cpu::Isa isa = host_machine().isa;
  unsigned a = 0, b = 0, c = 0, d = 0;
  static const bool kHasAmx = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1);
  // oneDNN reaches about a quarter of the 512 products that the unit can do in a cycle.
  if (type == Element::BF16 && kHasAmx && isa == cpu::Isa::Avx512) return 1.0 / 128;
  // MKL multiplies complex128 10 to 50% faster than we do (Zen 3, Skylake), but leaves AMD's AVX-512 unused.
  // On Intel's, it is a fifth faster in the other types too.
  const bool is_wide = isa == cpu::Isa::Avx512;
  if (type == Element::C128 && at::hasMKL() && !(is_wide && __builtin_cpu_is("amd")))
    return is_wide ? 0.21 : 0.42;
  if (type >= Element::F32 && at::hasMKL() && is_wide && __builtin_cpu_is("intel"))
    return type == Element::F32 ? 0.026 : type == Element::F64 ? 0.055 : 0.1;
#elif defined(__APPLE__)
  // An estimate for Accelerate, whose matrix unit does at least eight times what a vector FMA does.
  if (type >= Element::F32) return bytes_of(type) * (is_complex(type) ? 2 : 1) / 512.0;
#endif
  return INFINITY;
}

double price(const Step& step) {
  if (step.unary || step.semiring != Semiring::Plain) return INFINITY;
  const cpu::Census census(step);
  if (census.summed == 0) return INFINITY;
  if (switches().aten_leads) return 0;
  if (census.products < kLeastProducts || census.rows == 0 || census.columns == 0) return INFINITY;
  const double rate = cycles_per_product(step.element[kResult]);
  if (rate == INFINITY) return INFINITY;
  const MatmulPlan plan = plan_matmul(step, traits_of(c10::kCPU));
  const double matrices = plan.batch.size * volume(plan.loops);
  const double elements =
      (plan.rows.size + plan.columns.size) * plan.sum.size + plan.rows.size * plan.columns.size;
  // ATen resolves a lazy conjugate in a copy.
  const int64_t copied = plan.copied_bytes + step.conjugated[kLeft] * step.bytes(kLeft) +
                         step.conjugated[kRight] * step.bytes(kRight);
  const int64_t shortest = std::min({plan.rows.size, plan.columns.size, plan.sum.size});
  const bool is_far_ahead = plan.operand_type == Element::BF16 || plan.operand_type == Element::C128;
  if (shortest < (is_far_ahead ? kLeastSide : kLeastSideForASmallLead)) return INFINITY;
  return census.products * rate * (1 + kEdge / shortest) + plan.launches * kCall + copied * kCopiedByte +
         matrices * (kMatrix + elements * bytes_of(plan.operand_type) * kReadByte);
}

std::unique_ptr<const Task> compile(const Step& step, double cycles) {
  auto launch = std::make_unique<Launch>(step, traits_of(c10::kCPU));
  launch->cycles = cycles;
  launch->parts = step.scaled ? 1 : std::ceil(cycles / host_threads() / kCyclesOfPart + 1e-9);
  return launch;
}

}  // namespace

const cpu::OutsideKernel kOnCpu = {price, compile};

}  // namespace fasteinsum::aten
