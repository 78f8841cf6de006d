// How threads share a step in which any entry may add to any output.
#include "cpu/kernels/indexed/plan.h"
#include "cpu/scratch.h"

namespace fasteinsum::cpu {
namespace {

// What each thread pays for every entry, if they share the range of the key. The second also counts the loss
// of a direct loop.
constexpr double kScannedEntry = 1.5, kScannedInPlaceOfDirect = 6;

// Bounds of the key that have about equally many entries between them, by a sample.
Sizes bounds_of_key(const IndexedStep& step, int key, int parts) {
  constexpr int64_t kSampledForPart = 32;
  const Coordinates& coordinates = step.coordinates[key];
  Sizes sample(parts * kSampledForPart), bounds = {0};
  for (int64_t i = 0; i < std::ssize(sample); ++i)
    sample[i] = coordinates.of_entry(step.entries * i / std::ssize(sample));
  ranges::sort(sample);
  for (int part = 1; part < parts; ++part) bounds.push_back(sample[part * kSampledForPart]);
  bounds.push_back(coordinates.size);
  return bounds;
}

bool scatter_alone(IndexedPlan plan, Range range, const Machine& machine, Watch* watch) {
  plan.way = IndexedPlan::Apart;
  return run_indexed_job({plan, range, watch}, machine.isa);
}

// Each of the `parts` scatters some of the entries into a result of its own, and those are added in order.
bool scatter_apart(const IndexedStep& step, int parts, const Machine& machine, Watch* watch) {
  const int64_t elements = step.result_elements, pitch = round_up(elements, kLineBytes),
                item = bytes_of(step.type);
  const Scratch results(Scratch::Blocks, parts * pitch * item);
  std::atomic<bool> is_valid = true;
  share(machine.pool, parts, parts, parts, [&](int64_t, int64_t part, int64_t) {
    IndexedStep own = step;
    own.result.data = results.data() + part * pitch * item;
    clear_indexed_result(own, {0, elements});
    const Range range = {bound_of_part(step, part, parts), bound_of_part(step, part + 1, parts)};
    if (!scatter_alone({own, machine}, range, machine, watch)) is_valid = false;
  });
  add_up_parts(step, results.data(), pitch, parts, step.result.data, elements, machine);
  return is_valid;
}

// Where rows are wide, each of the `parts` scatters all the entries into some columns of the cleared result.
bool scatter_by_columns(const IndexedStep& step, int inner, int parts, const Machine& machine, Watch* watch) {
  const int64_t item = bytes_of(step.type), width = step.dense_sizes[inner],
                each = round_up(ceil_div(width, parts), kLineBytes / item);
  std::atomic<bool> is_valid = true;
  share(machine.pool, ceil_div(width, each), parts, parts, [&](int64_t, int64_t part, int64_t) {
    IndexedStep own = step;
    own.dense_sizes[inner] = std::min(each, width - part * each);
    own.result.data += part * each * item;
    for (IndexedTensor& factor : own.factors) factor.data += part * each * item * factor.along_dense[inner];
    if (!scatter_alone({own, machine}, {0, bound_of_part(step, 1, 1)}, machine, watch)) is_valid = false;
  });
  return is_valid;
}

double cycles_of_scanning(const IndexedPlan& plan) {
  const bool could_be_direct = plan.factor_by_rows >= 0 && has_direct_strips(plan.step);
  return plan.step.entries * (could_be_direct ? kScannedInPlaceOfDirect : kScannedEntry);
}

// Results of their own have to cost the threads less than scanning each other's entries would.
bool should_scatter_apart(const IndexedPlan& plan, double cycles, int workers) {
  const int64_t bytes = plan.step.result_elements * bytes_of(plan.step.type);
  return workers > 1 && plan.step.may_take_memory && bytes > 0 && workers * bytes <= kMostBytesApart &&
         bytes * kOwnResultByte < (plan.key < 0 ? cycles / workers : cycles_of_scanning(plan));
}

// Unless rows are whole lines, two threads write to the line at each border, so those have to be far apart.
bool should_scatter_by_columns(const IndexedPlan& plan, int workers) {
  if (plan.factor_by_rows < 0 || workers == 1) return false;
  const int64_t row_bytes = plan.step.dense_sizes[plan.inner] * bytes_of(plan.step.type);
  return row_bytes >= workers * (row_bytes % kLineBytes == 0 ? 2 : 8) * kLineBytes;
}

// How many of the workers repay their scanning. They also share the waiting for a result beyond L2.
int workers_by_key(const IndexedPlan& plan, double cycles, int workers, const Machine& machine) {
  constexpr double kMissedLine = 3;
  const IndexedStep& step = plan.step;
  if (plan.key < 0 || step.entries == 0) return 1;
  if (const double bytes = step.result_elements * bytes_of(step.type); bytes > machine.caches.l2)
    cycles += step.entries * kMissedLine * bytes / step.coordinates[plan.key].size / kLineBytes;
  const double walking = step.is_compressed ? step.coordinates[0].size * kCompressedRow : 0;  // by each one
  return std::clamp<double>(cycles / (2 * (cycles_of_scanning(plan) + walking)), 1, workers);
}

// Each of the `parts` scans all the entries, and adds those whose key is in its range to the cleared result.
bool scatter_by_key(const IndexedPlan& plan, int parts, const Machine& machine, Watch* watch) {
  const Sizes bounds = bounds_of_key(plan.step, plan.key, parts);
  std::atomic<bool> is_valid = true;
  share(machine.pool, parts, parts, parts, [&](int64_t, int64_t part, int64_t) {
    if (!run_indexed_job({plan, {bounds[part], bounds[part + 1]}, watch}, machine.isa)) is_valid = false;
  });
  return is_valid;
}

}  // namespace

bool run_scatter(IndexedPlan plan, double cycles, const Machine& machine, Watch* watch) {
  const IndexedStep& step = plan.step;
  const int workers = machine.workers_for(cycles);
  if (should_scatter_apart(plan, cycles, workers)) return scatter_apart(step, workers, machine, watch);
  clear_whole_result(step, machine);
  if (should_scatter_by_columns(plan, workers))
    return scatter_by_columns(step, plan.inner, workers, machine, watch);
  const int parts = workers_by_key(plan, cycles, workers, machine);
  return parts > 1 ? scatter_by_key(plan, parts, machine, watch)
                   : scatter_alone(std::move(plan), {0, bound_of_part(step, 1, 1)}, machine, watch);
}

}  // namespace fasteinsum::cpu
