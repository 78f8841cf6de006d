// Max-plus and min-plus on integers, whose sums saturate.
#ifdef FE_SET  // the loops

template <class T, bool Greatest>
class Saturating {
  using V = Vector<T>;
  using Ring = WholeTropical<Greatest>;
  static constexpr T kZero = Ring::template kZero<T>;

 public:
  static void run(const SaturatingPlan& plan, const Job& job) {
    const Dim along = plan.along;
    const int64_t vectors = along.is_kept() ? ceil_div(along.size, kWidth<T>) : 1;
    Odometer output(plan.kept, job.blocks.begin / vectors);
    for (int64_t block = job.blocks.begin; block < job.blocks.end && !job.should_stop(); ++block) {
      const int64_t first = block % vectors * kWidth<T>;
      const int64_t end = along.is_kept() ? std::min(along.size, first + kWidth<T>) : along.size;
      V best = repeat<V>(kZero);
      for (int64_t start = first; start < end; start += kWidth<T>)
        best = Ring::add(
            best, sum_of_lanes(plan, job, output.offset, start, std::min<int64_t>(kWidth<T>, end - start)));
      T* const to = static_cast<T*>(job.result) + output.offset[kResult];
      *(along.is_kept() ? to + first * along.stride[kResult] : to) = best[0];
      for (int64_t lane = 1; lane < std::min<int64_t>(kWidth<T>, end - first); ++lane) {
        T& target = to[(first + lane) * along.stride[kResult]];
        target = along.is_kept() ? best[lane] : Ring::add(target, best[lane]);
      }
      if ((block + 1) % vectors == 0) output.advance();
    }
  }

 private:
  // Lanes past the `count` repeat the last, which changes no maximum.
  static FE_INLINE V load(const T* from, int64_t stride, int64_t count) {
    if (stride == 0) return repeat<V>(*from);
    if (stride == 1 && count == kWidth<T>) return read<V>(from);
    T lanes[kWidth<T>];
    for (int64_t lane = 0; lane < kWidth<T>; ++lane) lanes[lane] = from[std::min(lane, count - 1) * stride];
    return read<V>(lanes);
  }

  static V sum_of_lanes(const SaturatingPlan& plan, const Job& job, const Offsets& origin, int64_t start,
                        int64_t count) {
    const Offsets across = plan.along.stride;
    const Dim inner = plan.inner_sum;
    const T* const lefts = static_cast<const T*>(job.left) + origin[kLeft] + start * across[kLeft];
    const T* const rights = static_cast<const T*>(job.right) + origin[kRight] + start * across[kRight];
    const bool unary = job.types.unary;
    V best = repeat<V>(kZero);
    Odometer outer(plan.outer_sums, 0);
    for (int64_t rest = plan.outer_terms; rest > 0; --rest, outer.advance()) {
      const T *left = lefts + outer.offset[kLeft], *right = rights + outer.offset[kRight];
      for (int64_t k = 0; k < inner.size; ++k, left += inner.stride[kLeft], right += inner.stride[kRight]) {
        const V a = load(left, across[kLeft], count);
        best = Ring::add(best, unary ? a : Ring::multiply(a, load(right, across[kRight], count)));
      }
    }
    return best;
  }
};

template <Element Type>
struct SaturatingLoops {
  static void run(const SaturatingPlan& plan, const Job& job) {
    if constexpr (is_integer(Type) && Type != Element::Bool) {
      using T = typename Format<Type>::Stored;
      job.types.semiring == Semiring::MaxPlus ? Saturating<T, true>::run(plan, job)
                                              : Saturating<T, false>::run(plan, job);
    }
  }
};

void run_saturating(const SaturatingPlan& plan, const Job& job) {
  with_element<SaturatingLoops>(job.types.element[kLeft], plan, job);
}

#else  // the plan
#include <limits>
#include <vector>

#include "cpu/kernel.h"

namespace fasteinsum::cpu {
namespace {

struct SaturatingPlan {
  Dim along;  // which the vectors run along. It may be kept or summed.
  Dim inner_sum = {1, {}};
  std::vector<Dim> kept, outer_sums;
  int64_t outer_terms;
};

}  // namespace
}  // namespace fasteinsum::cpu

#define FE_LOOPS "cpu/kernels/saturating.cpp"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {
namespace {

constexpr double kTerm = 5, kGatheredLane = 2, kOutput = 40;  // in cycles

int64_t lanes_of(const Step& step, const Machine& machine) {
  return machine.geometry().vector_bytes / bytes_of(step.element[kLeft]);
}

double price_along(const Dim& along, const Step& step, const Machine& machine) {
  const int64_t lanes = lanes_of(step, machine), vectors = ceil_div(along.size, lanes);
  double row = vectors * kTerm;
  for (Side side : {kLeft, kRight}) {
    const int64_t gathered = along.stride[side] == 1 ? along.size % lanes != 0 : along.in(side) ? vectors : 0;
    row += gathered * lanes * kGatheredLane;
  }
  const double outputs = footprint(step.dims, kResult);
  return row * volume(step.dims) / along.size +
         kOutput * (along.is_kept() ? outputs / along.size : outputs) * vectors;
}

Dim best_along(const Step& step, const Machine& machine) {
  if (step.dims.empty()) return {1, {}};
  return ranges::min(step.dims, {}, [&](const Dim& dim) { return price_along(dim, step, machine); });
}

std::unique_ptr<Kernel> plan(Step& step, const Machine& machine, Variant) {
  auto kernel = std::make_unique<PlannedKernel<SaturatingPlan> >();
  SaturatingPlan& plan = kernel->plan;
  plan.along = best_along(step, machine);
  Dims others = step.dims;
  if (!others.empty()) others.erase(ranges::find(others, plan.along) - others.begin());
  sort_by(others, kLeft);
  for (const Dim& dim : others) {
    if (dim.is_summed() && plan.inner_sum.size == 1)
      plan.inner_sum = dim;
    else
      (dim.is_kept() ? plan.kept : plan.outer_sums).push_back(dim);
  }
  plan.outer_terms = volume(plan.outer_sums);
  kernel->name = "saturating";
  kernel->loops = FE_FOR_SET(machine.isa, run_saturating);
  kernel->blocks =
      volume(plan.kept) * (plan.along.is_kept() ? ceil_div(plan.along.size, lanes_of(step, machine)) : 1);
  return kernel;
}

}  // namespace

extern const Family kSaturating = {
    .applies = [](const Step&, const Census&, const Machine&, Variant) { return true; },
    .price = [](const Step& step, const Machine& machine,
                Variant) { return price_along(best_along(step, machine), step, machine); },
    .plan = plan,
    .saturates = true};

}  // namespace fasteinsum::cpu
#endif
