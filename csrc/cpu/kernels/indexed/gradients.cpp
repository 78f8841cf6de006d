// When one sweep makes all the gradients of a step (cpu/kernels/indexed/gradients.h), and how threads share
// it. Each takes some entries, and has its own copy of any gradient to which others would add too.
#include <cmath>

#include "cpu/kernels/indexed/plan.h"
#include "cpu/scratch.h"

namespace fasteinsum::cpu {
namespace {

using Gradients = std::span<const IndexedGradient>;

// Measured on Zen 5, for each turn of each entry.
constexpr double kTensor = 2, kTensorVector = 1;

// The loops look up gradients as they do factors. A result on the entries keeps them from looking for runs.
IndexedStep with_gradients_as_factors(IndexedStep step, Gradients gradients) {
  for (const IndexedGradient& gradient : gradients) step.factors.push_back(gradient.tensor);
  step.result.along_entries = 1;
  return step;
}

bool can_sweep(const IndexedPlan& plan, int gradients) {
  const int factors = plan.step.factors.size() - gradients;
  const auto is_vector = [&](int factor) { return ranges::count(plan.vectors, factor) > 0; };
  for (int factor = 0; factor < gradients; ++factor) {
    if (is_vector(factor) != is_vector(factors + factor)) return false;
  }
  const auto vectors = ranges::count_if(plan.vectors, [&](int factor) { return factor < factors; });
  return vectors >= 2 && vectors <= kMostVectorFactors && plan.step.entries > 0 && plan.turns() > 0;
}

// Otherwise the time goes into waiting for each row. A step for each gradient is then faster, since it keeps
// its sums in registers, and fetches ahead.
bool reuses_rows(const IndexedPlan& plan) {
  return ranges::any_of(
      plan.vectors, [&](int factor) { return ranges::count(plan.step.factors[factor].along_dense, 0) > 0; });
}

// On average. The loops add term after term, as index_add does, which rounds worse than chunks once a sum is
// long.
bool has_short_sums(const IndexedPlan& plan, const IndexedGradient& gradient) {
  const int64_t width = gradient.tensor.along_dense[plan.inner] != 0 ? plan.step.dense_sizes[plan.inner] : 1;
  return double(plan.step.entries) * plan.turns() * width <= double(kChunk) * gradient.elements;
}

double cycles_of_sweep(const IndexedPlan& plan, const Machine& machine) {
  const IndexedStep& step = plan.step;
  const double vectors =
      plan.vectors.size() * ceil_div(step.dense_sizes[plan.inner], machine.geometry().lanes(step.type));
  return double(step.entries) * plan.turns() * (step.factors.size() * kTensor + vectors * kTensorVector);
}

// Where one part keeps its copies, in bytes. After the last comes their total, and a gradient without a copy
// takes up none.
Sizes places_of_copies(const IndexedStep& step, Gradients gradients, int parts) {
  Sizes places = {0};
  for (const auto& [tensor, elements] : gradients) {
    const bool is_divided =
        tensor.along_entries != 0 || (step.is_compressed && tensor.along_coordinates[0] != 0);
    const int64_t bytes = parts == 1 || is_divided ? 0 : round_up(elements * bytes_of(step.type), kLineBytes);
    places.push_back(places.back() + bytes);
  }
  return places;
}

}  // namespace

double price_gradients(const IndexedStep& step, Gradients gradients, const Machine& machine) {
  constexpr double kMostShareOfCopies = 0.15;
  const IndexedStep all = with_gradients_as_factors(step, gradients);
  const IndexedPlan plan(all, machine);
  if (!can_sweep(plan, gradients.size()) || !reuses_rows(plan) ||
      !ranges::all_of(gradients, [&](const IndexedGradient& one) { return has_short_sums(plan, one); }))
    return INFINITY;
  const double cycles = cycles_of_sweep(plan, machine);
  const int parts = machine.workers_for(cycles);
  const int64_t copied = parts * places_of_copies(step, gradients, parts).back();
  return copied > kMostBytesApart || copied * kOwnResultByte > kMostShareOfCopies * cycles ? INFINITY
                                                                                           : cycles;
}

bool run_gradients(const IndexedStep& step, Gradients gradients, const Machine& machine, Watch* watch) {
  if (!covers_entries(step)) return false;
  const IndexedStep all = with_gradients_as_factors(step, gradients);
  const int parts = machine.workers_for(cycles_of_sweep(IndexedPlan(all, machine), machine));
  const Sizes places = places_of_copies(step, gradients, parts);
  const auto is_copied = [&](size_t n) { return places[n + 1] > places[n]; };
  const int64_t item = bytes_of(step.type), pitch = places.back();
  const Scratch copies(Scratch::Blocks, parts * pitch);
  const auto written_by = [&](int64_t part, size_t n) {
    return is_copied(n) ? copies.data() + part * pitch + places[n] : gradients[n].tensor.data;
  };

  share(machine.pool, parts, parts, parts, [&](int64_t, int64_t part, int64_t) {
    for (size_t n = 0; n < gradients.size(); ++n) {
      const auto& [tensor, elements] = gradients[n];
      const Range own = is_copied(n)
                            ? Range{0, elements}
                            : Range{start_of(part, elements, parts), start_of(part + 1, elements, parts)};
      if (!lies_on_entries(tensor))
        std::memset(written_by(part, n) + own.begin * item, 0, (own.end - own.begin) * item);
    }
  });
  std::atomic<bool> is_valid = true;
  share(machine.pool, parts, parts, parts, [&](int64_t, int64_t part, int64_t) {
    IndexedStep own = all;
    for (size_t n = 0; n < gradients.size(); ++n)
      own.factors[step.factors.size() + n].data = written_by(part, n);
    const IndexedPlan plan(own, machine);
    const Range range = {bound_of_part(step, part, parts), bound_of_part(step, part + 1, parts)};
    if (!run_gradients_job({plan, range, watch}, gradients.size(), machine.isa)) is_valid = false;
  });
  for (size_t n = 0; n < gradients.size(); ++n) {
    if (is_copied(n))
      add_up_parts(step, written_by(0, n), pitch / item, parts, gradients[n].tensor.data,
                   gradients[n].elements, machine);
  }
  return is_valid;
}

}  // namespace fasteinsum::cpu
