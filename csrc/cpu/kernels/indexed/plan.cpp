#include "cpu/kernels/indexed/plan.h"

#include <bit>
#include <cmath>
#include <optional>

#include "cpu/costs.h"
#include "cpu/scratch.h"
#include "cpu/task.h"

namespace fasteinsum::cpu {
namespace {

// Measured on Zen 5.
constexpr double kEntry = 2.5, kIndexedVector = 1.5;
constexpr double kIndexedGrain = 2e5;

// The longest dense dimension that is contiguous wherever it appears.
int find_inner(const IndexedStep& step) {
  int inner = -1;
  for (int dim = 0; dim < std::ssize(step.dense_sizes); ++dim) {
    const auto has_it = [&](const IndexedTensor& tensor) { return tensor.along_dense[dim] != 0; };
    const auto suits = [&](const IndexedTensor& tensor) {
      return !has_it(tensor) || tensor.along_dense[dim] == 1;
    };
    if (ranges::any_of(step.factors, has_it) && ranges::all_of(step.factors, suits) && suits(step.result) &&
        (inner < 0 || step.dense_sizes[dim] > step.dense_sizes[inner]))
      inner = dim;
  }
  return inner;
}

// Bounds of rows that have about equal work. They are in order only if the pointers are, which the jobs
// check.
int64_t first_row_of(const IndexedStep& step, int64_t part, int64_t parts) {
  const Coordinates& pointers = step.coordinates[0];
  const double wanted = (step.entries + pointers.size * kCompressedRow / kEntry) * part / parts;
  int64_t low = part == parts ? pointers.size : 0, high = part == 0 ? 0 : pointers.size;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (pointers[middle] + middle * kCompressedRow / kEntry < wanted)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

template <class Number>
void fill(const IndexedStep& step, Range elements, Number value) {
  Number* const result = reinterpret_cast<Number*>(step.result.data);
  // At -O2, GCC would store the numbers one by one.
  std::array<Number, kLineBytes / sizeof(Number)> line;
  line.fill(value);
  for (; elements.begin + std::ssize(line) <= elements.end; elements.begin += line.size())
    std::memcpy(result + elements.begin, line.data(), sizeof(line));
  std::fill(result + elements.begin, result + elements.end, value);
}

double bytes_of_largest_table(const IndexedStep& step) {
  double most = 0;
  for (const IndexedTensor& factor : step.factors) {
    double elements = 0;
    for (int axis = 0; int64_t stride : factor.along_coordinates)
      elements += std::abs(stride) * double(step.coordinates[axis++].size);
    most = std::max(most, elements);
  }
  return most * bytes_of(step.table_type);
}

bool is_matrix_times_table(const IndexedPlan& plan) {
  const IndexedStep& step = plan.step;
  const std::span<const Coordinates> axes = step.coordinates;
  if (plan.way != IndexedPlan::ByRows || !plan.overwrites || plan.vectors.size() != 1 ||
      plan.scalars.size() > 1 || axes.size() < 2 || ranges::count(step.result.along_dense, 0) > 0)
    return false;
  const auto depends_on = [&](int factor, size_t count) {
    return ranges::any_of(std::span(step.factors[factor].along_coordinates).first(count), std::identity());
  };
  return !axes.back().is_counted && axes.back().stride == 1 &&
         ranges::all_of(axes.subspan(1, axes.size() - 2), &Coordinates::is_counted) &&
         step.factors[plan.vectors[0]].along_entries == 0 && !depends_on(plan.vectors[0], axes.size() - 1) &&
         (plan.scalars.empty() || !depends_on(plan.scalars[0], axes.size()));
}

// The loop over very narrow rows is so short that the processor runs far enough ahead by itself.
bool needs_no_fetching(const IndexedPlan& plan, double table_bytes, const Machine& machine) {
  const int64_t row_bytes = plan.step.dense_sizes[plan.inner] * bytes_of(plan.step.type);
  return plan.outer.empty() && row_bytes <= kLineBytes / (table_bytes <= machine.caches.l3 ? 2 : 4);
}

// Rows that are a multiple of some lines apart crowd into a part of each cache's sets.
bool should_pack_table(const IndexedPlan& plan, const Machine& machine) {
  constexpr int64_t kLeastUses = 16;  // of each row by each thread
  const IndexedStep& step = plan.step;
  const int64_t rows = step.coordinates.back().size, item = bytes_of(step.type);
  return step.may_take_memory && step.dense_sizes[plan.inner] * item > kMostStripBytes &&
         step.factors[plan.vectors[0]].along_coordinates.back() * item % (2 * kMostStripBytes) == 0 &&
         rows * kMostStripBytes <= machine.block_share * machine.caches.l2 / 2 &&
         machine.threads * rows * kMostStripBytes <= kMostBytesApart / 2 &&
         step.entries >= kLeastUses * rows * machine.threads;
}

// Where a table comes from memory, a few rows take all their strips in turn. The lines and pages that
// neighbouring strips share are then fetched once. Several tables would crowd each other out that way.
int64_t rows_of_block(const IndexedPlan& plan, const Machine& machine) {
  constexpr double kEntriesOfBlock = 384;
  const IndexedStep& step = plan.step;
  const bool is_one_strip =
      step.dense_sizes[plan.inner] <= kMostStripVectors * machine.geometry().lanes(step.type);
  if (is_one_strip || !plan.outer.empty() || !plan.fetches_far) return INT64_MAX;
  return std::ceil(kEntriesOfBlock * (step.coordinates[0].size + 1) / (step.entries + 1));
}

// Whether each head has a table of its own, and together they would lose a cache that one alone stays in. L2
// is worth less than finding the ends of short rows only once.
bool should_keep_heads_apart(const IndexedPlan& plan, const Machine& machine) {
  constexpr int64_t kLeastLongRow = 16;
  const IndexedStep& step = plan.step;
  const IndexedTensor& table = step.factors[plan.vectors[0]];
  if (plan.outer.empty() || table.along_dense[plan.outer[0]] < table.along_coordinates.back()) return false;
  const double bytes =
      double(step.coordinates.back().size) * step.dense_sizes[plan.inner] * bytes_of(step.type);
  const auto would_lose = [&](int64_t cache) { return bytes <= cache && kHeadsAtOnce * bytes > cache; };
  return would_lose(machine.caches.l3 / 2) ||
         (would_lose(machine.caches.l2) && step.entries >= kLeastLongRow * step.coordinates[0].size);
}

int find_factor_by_rows(const IndexedPlan& plan) {
  const IndexedStep& step = plan.step;
  const std::span<const Coordinates> axes = step.coordinates;
  if (!step.is_compressed || axes.size() != 2 || axes[1].is_counted || axes[1].stride != 1 ||
      plan.vectors.empty() || plan.scalars.size() > 1 || !plan.outer.empty())
    return -1;
  const auto lacks = [&](int factor, int axis) { return step.factors[factor].along_coordinates[axis] == 0; };
  const auto is_table = [&](int factor) { return step.factors[factor].along_entries == 0; };
  const auto is_weight = [&](int factor) { return lacks(factor, 0) && lacks(factor, 1); };
  if (!ranges::all_of(plan.vectors, is_table) || !ranges::all_of(plan.scalars, is_weight)) return -1;
  if (plan.key == 1 && plan.vectors.size() == 1 && step.result.along_dense[0] != 0)
    return lacks(plan.vectors[0], 1) ? plan.vectors[0] : -1;
  if (plan.way != IndexedPlan::ByEntries || !plan.overwrites || plan.vectors.size() != 2 ||
      step.result.along_dense[0] != 0 || step.result.along_entries != 1)
    return -1;
  for (const int own : {0, 1}) {
    if (lacks(plan.vectors[own], 1) && lacks(plan.vectors[1 - own], 0)) return plan.vectors[own];
  }
  return -1;
}

// A list whose rows are in order is worth compressing, if threads can then take rows in place of a scatter.
std::optional<bool> run_as_compressed(const IndexedStep& step, const Machine& machine, Watch* watch) {
  const Coordinates& rows = step.coordinates[0];
  // Single numbers are cheap to scatter, so only long rows of them repay it.
  const int64_t pitch = step.result.along_coordinates[0], least_length = pitch == 1 ? 16 : 1;
  if (step.is_compressed || !step.may_take_memory || rows.is_counted || step.result.along_entries != 0 ||
      pitch <= 0 || step.entries / least_length <= rows.size || step.entries > kChunk * rows.size ||
      rows.size * int64_t(sizeof(int64_t)) > kMostBytesApart)
    return std::nullopt;
  const Scratch starts(Scratch::Blocks, (rows.size + 1) * sizeof(int64_t));
  if (!compress_rows(rows, step.entries, machine, reinterpret_cast<int64_t*>(starts.data())))
    return std::nullopt;
  IndexedStep compressed = step;
  compressed.is_compressed = true;
  compressed.coordinates[0] = {starts.data(), 1, true, rows.size};
  return run_indexed(compressed, machine, watch);
}

// Two dense dimensions that lie as one in every tensor make a longer one.
std::optional<IndexedStep> with_merged_dims(const IndexedStep& step) {
  const int count = step.dense_sizes.size();
  for (int inner = 0; inner < count; ++inner) {
    for (int outer = 0; outer < count; ++outer) {
      const auto follows = [&](const IndexedTensor& tensor) {
        return tensor.along_dense[outer] == tensor.along_dense[inner] * step.dense_sizes[inner];
      };
      if (outer == inner || !follows(step.result) || !ranges::all_of(step.factors, follows)) continue;
      IndexedStep merged = step;
      const auto drop = [&](Sizes& list) { list.erase(list.begin() + outer); };
      merged.dense_sizes[inner] *= step.dense_sizes[outer];
      drop(merged.dense_sizes);
      drop(merged.result.along_dense);
      for (IndexedTensor& factor : merged.factors) drop(factor.along_dense);
      return merged;
    }
  }
  return std::nullopt;
}

}  // namespace

IndexedPlan::IndexedPlan(const IndexedStep& its_step, const Machine& machine)
    : step(its_step), inner(find_inner(step)) {
  for (int dim = 0; dim < std::ssize(step.dense_sizes); ++dim) {
    if (dim != inner) outer.push_back(dim);
  }
  for (int factor = 0; factor < std::ssize(step.factors); ++factor)
    (inner >= 0 && step.factors[factor].along_dense[inner] != 0 ? vectors : scalars).push_back(factor);

  const double table_bytes = bytes_of_largest_table(step);
  fetches_ahead = table_bytes > machine.caches.l2;
  fetches_far = table_bytes > machine.caches.l3 / 4;

  const Sizes& strides = step.result.along_coordinates;
  const int kept = strides.size() - ranges::count(strides, 0);
  if (step.result.along_entries != 0) {
    way = ByEntries;
    overwrites = kept == 0;
  } else if (step.is_compressed && strides[0] != 0) {
    way = ByRows;
    overwrites = kept == 1;
  } else {
    for (int axis = 0; axis < std::ssize(strides); ++axis) {
      if (strides[axis] != 0 && (key < 0 || step.coordinates[axis].size > step.coordinates[key].size))
        key = axis;
    }
  }
  overwrites &= step.entries > 0 && !ranges::count(step.dense_sizes, 0);
  const auto lies = [](const IndexedTensor& tensor, int64_t along_entries,
                       std::array<int64_t, 2> along_coordinates) {
    return tensor.along_entries == along_entries &&
           ranges::equal(tensor.along_coordinates, along_coordinates);
  };
  const auto is_plain = [&](int axis) {
    return step.coordinates[axis].stride == 1 &&
           step.coordinates[axis].is_wide == step.coordinates[1].is_wide;
  };
  for (const int axis : {0, 1}) {
    if (step.dense_sizes.empty() && step.factors.size() == 2 && lies(step.result, 0, {1 - axis, axis}) &&
        lies(step.factors[0], 1, {0, 0}) && lies(step.factors[1], 0, {axis, 1 - axis}) && is_plain(1) &&
        (step.is_compressed || is_plain(0)))
      axis_of_vector = axis;
  }
  picks_rows_of_table = has_direct_strips(step) && is_matrix_times_table(*this);
  factor_by_rows = find_factor_by_rows(*this);
  if (picks_rows_of_table && needs_no_fetching(*this, table_bytes, machine)) fetches_ahead = false;
  packs_table = picks_rows_of_table && should_pack_table(*this, machine);
  keeps_heads_apart = picks_rows_of_table && should_keep_heads_apart(*this, machine);
  if ((picks_rows_of_table && !packs_table) || (factor_by_rows >= 0 && way == ByEntries))
    rows_at_once = rows_of_block(*this, machine);
}

int64_t IndexedPlan::turns() const {
  int64_t count = !ranges::count(step.dense_sizes, 0);
  for (int dim : outer) count *= step.dense_sizes[dim];
  return count;
}

bool IndexedPlan::straddles_lines(const IndexedTensor& tensor, int64_t item_bytes) const {
  uint64_t steps = tensor.along_entries;
  for (int64_t stride : tensor.along_coordinates) steps |= stride;
  for (int dim : outer) steps |= tensor.along_dense[dim];
  const uint64_t boundary =
      std::bit_ceil<uint64_t>(std::min<int64_t>(step.dense_sizes[inner] * item_bytes, kLineBytes));
  return (reinterpret_cast<uintptr_t>(tensor.data) | steps * item_bytes) % boundary != 0;
}

int64_t bound_of_part(const IndexedStep& step, int64_t part, int64_t parts) {
  return step.is_compressed ? first_row_of(step, part, parts) : start_of(part, step.entries, parts);
}

bool covers_entries(const IndexedStep& step) {
  const Coordinates& pointers = step.coordinates[0];
  return !step.is_compressed || (pointers[0] == 0 && pointers[pointers.size] == step.entries);
}

void add_up_parts(const IndexedStep& step, char* first_part, int64_t pitch, int parts, char* total,
                  int64_t elements, const Machine& machine) {
  Step sum = {{{step.type, step.type, step.type}, {}, true, {}, step.semiring}, {}};
  if (elements > 1) sum.dims.push_back({elements, {1, 0, 1}});
  sum.dims.push_back({parts, {pitch, 0, 0}});
  const Buffer all = {first_part};
  KernelTask(sum, machine, choose(sum, machine)).run(&all, {total}, {});
}

void clear_indexed_result(const IndexedStep& step, Range elements) {
  const int64_t item = bytes_of(step.type);
  const bool is_least = step.semiring != Semiring::MinPlus;
  if (step.semiring == Semiring::Plain)
    std::memset(step.result.data + elements.begin * item, 0, (elements.end - elements.begin) * item);
  else if (step.type == Element::I64)
    fill<int64_t>(step, elements, is_least ? INT64_MIN : INT64_MAX);
  else if (step.type == Element::F32)
    fill<float>(step, elements, is_least ? -INFINITY : INFINITY);
  else
    fill<double>(step, elements, is_least ? -INFINITY : INFINITY);
}

void clear_whole_result(const IndexedStep& step, const Machine& machine) {
  const int workers = machine.workers_for(step.result_elements * bytes_of(step.type) * cost::kCachedByte);
  share(machine.pool, step.result_elements, workers, workers,
        [&](int64_t, int64_t begin, int64_t end) { clear_indexed_result(step, {begin, end}); });
}

std::optional<int> find_table(const IndexedStep& step, const Machine& machine) {
  const IndexedPlan plan(step, machine);
  if (!plan.picks_rows_of_table || !plan.outer.empty()) return std::nullopt;
  return plan.vectors[0];
}

double price_indexed(const IndexedStep& step, const Machine& machine) {
  const int inner = find_inner(step);
  double vectors = 1;
  for (int dim = 0; int64_t size : step.dense_sizes)
    vectors *= dim++ == inner ? ceil_div(size, machine.geometry().lanes(step.type)) : size;
  const double gathering = (step.factors.size() - 1) * (is_complex(step.type) ? 2 : 1) * kIndexedVector;
  return step.entries * (kEntry + vectors * gathering) +
         (step.is_compressed ? step.coordinates[0].size * kCompressedRow : 0) +
         step.result_elements * bytes_of(step.type) * cost::kCachedByte;
}

bool run_indexed(const IndexedStep& step, const Machine& machine, Watch* watch) {
  if (!covers_entries(step)) return false;
  if (const std::optional<IndexedStep> merged = with_merged_dims(step))
    return run_indexed(*merged, machine, watch);
  if (const std::optional<bool> is_valid = run_as_compressed(step, machine, watch)) return *is_valid;
  if (step.table_type != step.type && step.entries > 0 && !find_table(step, machine))
    throw std::logic_error("a pass cannot read its 16-bit table");
  IndexedPlan plan(step, machine);
  const double cycles = price_indexed(step, machine);
  if (plan.way == IndexedPlan::Scatter) return run_scatter(std::move(plan), cycles, machine, watch);
  if (!plan.overwrites) clear_whole_result(step, machine);
  const int workers = machine.workers_for(cycles);
  const int64_t parts = workers == 1 || plan.packs_table
                            ? workers
                            : workers * std::clamp<int64_t>(cycles / workers / kIndexedGrain, 1, 16);
  std::atomic<bool> is_valid = true;
  share(machine.pool, parts, workers, parts, [&](int64_t, int64_t begin, int64_t end) {
    const Range range = {bound_of_part(step, begin, parts), bound_of_part(step, end, parts)};
    if (is_valid && !run_indexed_job({plan, range, watch}, machine.isa)) is_valid = false;
  });
  return is_valid;
}

}  // namespace fasteinsum::cpu
