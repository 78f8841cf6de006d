#include "torch/devices/aten.h"

#include <ATen/Context.h>

#include "engine/host.h"
#include "engine/originals.h"

namespace fasteinsum::aten {
namespace {

// In cycles of one core.
constexpr double kCall = 20e3, kCopiedByte = 0.6;
constexpr double kCyclesOfPart = 5e8;        // on each thread, for which Ctrl-C has to wait
constexpr int64_t kLeastProducts = 1 << 20;  // below which the call alone costs more than could be saved

// Our kernels round a result of 16 bits once, and nothing before it.
bool rounds_more(const Step& step, const MatmulPlan& plan) {
  const bool scales_afterwards = !step.repeats.once() || (step.scaled && plan.copied[kResult]);
  return step.element[kLeft] != step.element[kResult] || scales_afterwards ||
         ranges::any_of(plan.loops, &Dim::is_summed);
}

double price(const Step& step) {
  if (step.unary || step.semiring != Semiring::Plain) return INFINITY;
  const cpu::Census census(step);
  if (census.summed == 0) return INFINITY;
  if (switches().aten_leads) return 0;
  if (census.products < kLeastProducts || census.rows == 0 || census.columns == 0) return INFINITY;
  const int64_t longest = census.products;  // that any side could be
  if (!blas_leads(torchs_blas(), {step.element[kResult], 1, longest, longest, longest})) return INFINITY;
  const MatmulPlan plan = plan_matmul(step, traits_of(c10::kCPU));
  if (is_half(step.element[kResult]) && (rounds_more(step, plan) || !at::globalContext().userEnabledMkldnn()))
    return INFINITY;
  const Stack stack = {plan.operand_type,
                       double(plan.batch.size) * volume(plan.loops),
                       plan.rows.size,
                       plan.sum.size,
                       plan.columns.size,
                       plan.sum.stride[kLeft] == 1,
                       plan.sum.stride[kRight] == 1};
  if (!blas_leads(torchs_blas(), stack)) return INFINITY;
  // ATen resolves a lazy conjugate in a copy.
  const int64_t copied = plan.copied_bytes + step.conjugated[kLeft] * step.bytes(kLeft) +
                         step.conjugated[kRight] * step.bytes(kRight);
  return price_blas(torchs_blas(), stack) + plan.launches * kCall + copied * kCopiedByte;
}

std::unique_ptr<const Task> compile(const Step& step, double cycles) {
  auto launch = std::make_unique<Launch>(step, traits_of(c10::kCPU));
  launch->cycles = cycles;
  launch->parts = step.scaled ? 1 : std::ceil(cycles / host_threads() / kCyclesOfPart + 1e-9);
  return launch;
}

}  // namespace

Blas torchs_blas() {
  const bool is_apples = platform::features().vendor == platform::Vendor::Apple;
  return at::hasMKL() ? Blas::Mkl : is_apples ? Blas::Accelerate : Blas::OpenBlas;
}

const cpu::OutsideKernel kOnCpu = {price, compile};

}  // namespace fasteinsum::aten
