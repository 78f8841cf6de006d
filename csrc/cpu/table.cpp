#include "cpu/kernel.h"

#include <cmath>

#include "cpu/costs.h"

namespace fasteinsum::cpu {

extern const Family kScalar, kDot, kDotTiles, kFewRows, kSmallMatrices, kLanes, kGemm, kConvert, kTranspose,
    kShuffle, kSaturating;

namespace {

constexpr int64_t kTiny = 96, kSmall = 4096;

constexpr KernelRow kRows[] = {
    {"transpose", &kTranspose, {}, kSmall},
    {"shuffle", &kShuffle, {}, kSmall},
    {"dot", &kDot, {}, kTiny},
    {"dot tiles", &kDotTiles, {}, kSmall},
    {"few rows", &kFewRows, {}, kSmall},
    {"small matrices", &kSmallMatrices, {}, kTiny},
    {"lanes", &kLanes, {kResult}, kTiny},
    {"lanes by left", &kLanes, {kLeft}, kSmall},
    {"lanes by right", &kLanes, {kRight}, kSmall},
    {"gemm", &kGemm, {kResult}, kTiny},
    {"gemm swapped", &kGemm, {kResult, true}, kTiny},
    {"gemm by operand", &kGemm, {kRight}, kSmall},
    {"gemm swapped by operand", &kGemm, {kRight, true}, kSmall},
    {"gemm on matrix unit", &kGemm, {kResult, false, true}, kSmall},
    {"gemm swapped on matrix unit", &kGemm, {kResult, true, true}, kSmall},
    {"scalar", &kScalar, {}, 0},  // one of these three applies to every step
    {"convert", &kConvert, {}, 0},
    {"saturating", &kSaturating, {}, 0},
};

bool applies(const KernelRow& row, const Step& step, const Census& census, const Machine& machine) {
  if (step.has_addend && (step.scaled || !row.family->may_take_addend)) return false;
  const bool needs_conversion = step.is_unsigned || step.widens_infinity();
  const bool saturates =
      step.semiring != Semiring::Plain && is_integer(step.element[kLeft]) && !needs_conversion;
  return saturates == row.family->saturates && (!needs_conversion || row.family->converts) &&
         row.family->applies(step, census, machine, row.variant);
}

double traffic(const Step& step) {
  return cost::kCachedByte * (step.bytes(kLeft) + step.bytes(kRight) + step.bytes(kResult));
}

}  // namespace

const std::span<const KernelRow> kKernels = kRows;

Choice choose(const Step& step, const Machine& machine, double most) {
  const Census census(step);
  const Element type = step.element[kLeft];
  const bool is_plain_sum = !step.unary && census.summed > 0 && accumulator_of(type) == type;
  const double per_lane = is_plain_sum ? 1.0 / machine.geometry().lanes(type) : 0, moving = traffic(step);
  Choice best = {nullptr, most - moving};
  for (const KernelRow& row : kRows) {
    const auto [call, term, output, is_by_element] = row.family->floor;
    if (census.products <= row.least_products ||
        best.cycles <= call + (census.products * term + census.outputs * output) *
                                  (is_by_element ? is_plain_sum : per_lane))
      continue;
    if (!applies(row, step, census, machine) || (row.family->suits && !row.family->suits(step, machine)))
      continue;
    if (const double cycles = row.family->price(step, machine, row.variant); cycles < best.cycles)
      best = {&row, cycles};
  }
  return {best.row, best.row ? best.cycles + moving : INFINITY};
}

Choice force(const KernelRow& row, const Step& step, const Machine& machine) {
  if (!applies(row, step, Census(step), machine)) {
    if (step.has_addend) return {nullptr, INFINITY};
    throw std::invalid_argument(std::string("the kernel '") + row.name + "' does not apply to a step");
  }
  return {&row, row.family->price(step, machine, row.variant) + traffic(step)};
}

}  // namespace fasteinsum::cpu
