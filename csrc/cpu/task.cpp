#include "cpu/task.h"

#include <cmath>
#include <cstring>

#include "cpu/scratch.h"

namespace fasteinsum::cpu {
namespace {

// Long steps are cut finer than the threads, so that a disturbed core does not hold up the rest.
constexpr double kGrainCycles = 2e6;
constexpr int64_t kGrainsPerWorker = 16;
constexpr int64_t kSplitSumBytes = 1 << 20;
constexpr double kLeastBlockShare = 1.0 / 32;
constexpr double kMostImbalance = 1.2;
constexpr double kCyclesWorthWatching = 2e7;

alignas(16) constexpr char kZero[16] = {};  // in every element type

}  // namespace

KernelTask::KernelTask(Step step, const Machine& machine, const Choice& choice, bool may_split_sum)
    : pool_(machine.pool), is_empty_sum_(step.repeats.never()), outputs_(footprint(step.dims, kResult)) {
  cycles = choice.cycles;
  if (is_empty_sum_) step.repeats = {};
  is_copy_ = step.unary && outputs_ == volume(step.dims);
  workers_ = machine.workers_for(cycles, step.bytes(kLeft) + step.bytes(kRight) + step.bytes(kResult));
  plan_within_scratch(step, machine, *choice.row);
  types_ = step;
  const bool splits = may_split_sum && should_split_sum(step);
  workers_ = std::min<int64_t>(workers_, splits ? kernel_->pieces : kernel_->blocks);
  if (splits) split_sum(machine);
  const int64_t least_grains = kernel_->has_unequal_blocks ? kGrainsPerWorker : 1;
  grains_ = workers_ * std::clamp<int64_t>(cycles / workers_ / kGrainCycles, least_grains, kGrainsPerWorker);
  memory.scratch =
      workers_ * (kernel_->scratch_bytes + (splits ? outputs_ * bytes_of(types_.element[kResult]) : 0));
}

// With smaller blocks, and if that is not enough, on fewer threads.
void KernelTask::plan_within_scratch(Step& step, Machine machine, const KernelRow& row) {
  const Step unplanned = step;
  machine.threads = workers_;
  for (;; machine.block_share *= 0.9) {
    kernel_ = row.family->plan(step = unplanned, machine, row.variant);
    const int64_t partial_sums =
        should_split_sum(step) ? outputs_ * bytes_of(accumulator_of(step.element[kLeft])) : 0;
    const int64_t fitting =
        std::max<int64_t>(machine.most_scratch / (kernel_->scratch_bytes + partial_sums + 1), 1);
    if (fitting >= workers_) return;
    if (machine.block_share > kLeastBlockShare) continue;
    machine.threads = workers_ = fitting;
    return void(kernel_ = row.family->plan(step = unplanned, machine, row.variant));
  }
}

bool KernelTask::should_split_sum(const Step& step) const {
  const int64_t blocks = kernel_->blocks, wide_bytes = bytes_of(accumulator_of(step.element[kLeft]));
  return round_up(blocks, workers_) > kMostImbalance * blocks && span_of(step.dims, kResult) == outputs_ &&
         !has_negative_stride(step.dims, kResult) && outputs_ * wide_bytes <= kSplitSumBytes &&
         (kernel_->pieces % workers_ == 0 || kernel_->pieces >= 2 * std::min<int64_t>(workers_, 2 * blocks));
}

void KernelTask::split_sum(const Machine& machine) {
  const Element wide = accumulator_of(types_.element[kLeft]);
  Step total;
  static_cast<StepTypes&>(total) = {.element = {wide, wide, types_.element[kResult]},
                                    .unary = true,
                                    .repeats = types_.repeats,
                                    .semiring = types_.semiring,
                                    .scaled = types_.scaled,
                                    .adds_to_zero = types_.adds_to_zero};
  if (outputs_ > 1) total.dims.push_back({outputs_, {1, 0, 1}});
  total.dims.push_back({workers_, {outputs_, 0, 0}});
  combine_ = std::make_unique<KernelTask>(total, machine, choose(total, machine), false);
  types_.element[kResult] = wide;
  types_.repeats = {};
  types_.scaled = false;
}

void KernelTask::run(const Buffer* operands, const Buffer& result, const Context& context) const {
  const void* left = is_empty_sum_ ? kZero : operands[kernel_->swapped].data;
  const void* right = types_.unary ? left : operands[!kernel_->swapped].data;
  const Job job = {types_,
                   left,
                   right,
                   types_.has_addend ? operands[2].data : nullptr,
                   result.data,
                   {0, kernel_->blocks},
                   {0, kernel_->pieces},
                   nullptr,
                   types_.scaled ? context.scaling : nullptr,
                   cycles >= kCyclesWorthWatching ? context.watch : nullptr};
  if (!combine_) {
    return share(pool_, kernel_->blocks, workers_, grains_, [&](int64_t, int64_t begin, int64_t end) {
      Job part = job;
      part.blocks = {begin, end};
      run_share(part);
      if (context.watch) context.watch->advance(cycles * (end - begin) / kernel_->blocks);
    });
  }
  const int64_t bytes = outputs_ * bytes_of(types_.element[kResult]);
  const Scratch sums(Scratch::PartialSums, workers_ * bytes);
  const Buffer partials = {sums.data()};
  share(pool_, kernel_->pieces, workers_, workers_, [&](int64_t worker, int64_t begin, int64_t end) {
    Job part = job;
    part.pieces = {begin, end};
    part.result = partials.data + worker * bytes;
    run_share(part);
    if (context.watch) context.watch->advance(cycles / workers_);
  });
  combine_->run(&partials, result, context);
}

void KernelTask::run_share(Job job) const {
  if (job.should_stop()) return;
  const Scratch packing(Scratch::Packing, kernel_->scratch_bytes);
  job.scratch = packing.data();
  kernel_->run(job);
}

AddendSteps::AddendSteps(const Step& step)
    : copy{{{step.element[kResult], step.element[kResult], step.element[kResult]}, {}, true}, {}},
      rest(step) {
  for (Dim& dim : rest.dims) {
    if (dim.is_kept())
      copy.dims.push_back({dim.size, {std::exchange(dim.addend_stride, 0), 0, dim.stride[kResult]}});
  }
  rest.has_addend = false;
  rest.scaled = true;
  fuse(copy.dims);
  fuse(rest.dims);
}

AddendTask::AddendTask(const Step& step, std::unique_ptr<const Task> copy, std::unique_ptr<const Task> rest)
    : copy_(std::move(copy)), rest_(std::move(rest)), addend_(step.unary ? 1 : 2), is_scaled_(step.scaled) {
  cycles = copy_->cycles + rest_->cycles;
  memory = rest_->memory;
}

void AddendTask::run(const Buffer* operands, const Buffer& result, const Context& context) const {
  static constexpr Scaling kOntoResult = {.beta = 1, .whole_beta = 1};
  copy_->run(operands + addend_, result, context);
  Context onto_addend = context;
  if (!is_scaled_) onto_addend.scaling = &kOntoResult;
  rest_->run(operands, result, onto_addend);
}

StepReport KernelTask::report() const {
  const int64_t result_bytes = outputs_ * bytes_of(types_.element[kResult]);
  StepReport report = {kernel_->name, is_copy_ ? result_bytes : kernel_->copied_bytes,
                       workers_ * kernel_->scratch_bytes};
  if (!combine_) {
    const auto weight = [&](int64_t block) { return kernel_->weight(block); };
    report.sharing = {cycles, workers_, busiest_part(kernel_->blocks, workers_, grains_, weight)};
    return report;
  }
  report.kernel += ", split sum";
  report.scratch_bytes += workers_ * result_bytes;
  const Sharing total = combine_->report().sharing;
  const double longest =
      cycles * ceil_div(kernel_->pieces, workers_) / kernel_->pieces + total.cycles * total.busiest;
  report.sharing = {cycles + total.cycles, workers_, longest / (cycles + total.cycles)};
  return report;
}

namespace {

// Measured on Zen 3.
constexpr double kMirrorCycles = 1.5;    // for each output
constexpr double kDiagonalColumns = 22;  // that a row computes for nothing, since tiles straddle the diagonal
constexpr int64_t kBand = 16;  // rows that are mirrored together, so that whole cache lines are read

Step triangular(Step step) {
  step.triangular = true;
  return step;
}

template <class Item, bool Conjugates = false>
void mirror_band(char* matrix, int64_t side, int64_t first, int64_t row_stride, int64_t column_stride) {
  const auto at = [&](int64_t row, int64_t column) {
    return matrix + (row * row_stride + column * column_stride) * int64_t(sizeof(Item));
  };
  const int64_t last = std::min(first + kBand, side);
  for (int64_t column = 0; column < last; ++column) {
    for (int64_t row = std::max(first, column + 1); row < last; ++row) {
      Item item;
      std::memcpy(&item, at(row, column), sizeof item);
      if constexpr (Conjugates) item = {item.real(), 0 - item.imag()};  // as a sum, it is never -0
      std::memcpy(at(column, row), &item, sizeof item);
    }
  }
}

auto mirror_for(Element type, bool conjugates) {
  using C64 = std::complex<float>;
  using C128 = std::complex<double>;
  if (conjugates) return type == Element::C64 ? mirror_band<C64, true> : mirror_band<C128, true>;
  switch (bytes_of(type)) {
    case 1: return mirror_band<uint8_t>;
    case 2: return mirror_band<uint16_t>;
    case 4: return mirror_band<uint32_t>;
    case 8: return mirror_band<uint64_t>;
    default: return mirror_band<C128>;
  }
}

bool is_symmetric(const Step& step) {
  if (!step.twins || step.scaled || step.has_addend) return false;
  const Dims rows = select(step.dims, &Dim::is_row), columns = select(step.dims, &Dim::is_column);
  const auto is_alike = [](const Dim& dim) {
    return dim.is_row() || dim.is_column() || dim.stride[kLeft] == dim.stride[kRight];
  };
  return rows.size() == 1 && columns.size() == 1 && rows[0].size == columns[0].size &&
         rows[0].stride[kLeft] == columns[0].stride[kRight] && ranges::all_of(step.dims, is_alike);
}

}  // namespace

void run_unary(const Dims& dims, Element from, Element to, const void* source, void* target,
               const Machine& machine) {
  Step step = {{{from, from, to}, {}, true}, dims};
  fuse(step.dims);
  const Buffer operand = {static_cast<char*>(const_cast<void*>(source))};
  KernelTask(step, machine, choose(step, machine)).run(&operand, {static_cast<char*>(target)}, {});
}

double SymmetricTask::price(const Step& step, const Choice& choice) {
  if (!choice.row || !choice.row->family->skips_triangle || !is_symmetric(step)) return INFINITY;
  const double computed = 0.5 + kDiagonalColumns / volume(select(step.dims, &Dim::is_row));
  return choice.cycles * computed + kMirrorCycles * footprint(step.dims, kResult);
}

SymmetricTask::SymmetricTask(const Step& step, const Machine& machine, const Choice& choice)
    : half_(triangular(step), machine, {choice.row, choice.cycles / 2}),
      pool_(machine.pool),
      type_(step.element[kResult]),
      is_hermitian_(is_complex(step.element[kLeft]) && step.conjugated[kLeft] != step.conjugated[kRight]) {
  const Dims batch = select(step.dims, &Dim::is_batch);
  batch_.assign(batch.begin(), batch.end());
  Dim row = select(step.dims, &Dim::is_row)[0], column = select(step.dims, &Dim::is_column)[0];
  if (row.distance(kResult) < column.distance(kResult)) std::swap(row, column);
  side_ = row.size;
  row_stride_ = row.stride[kResult];
  column_stride_ = column.stride[kResult];
  const double mirroring = kMirrorCycles * footprint(step.dims, kResult);
  workers_ = machine.workers_for(mirroring);
  cycles = price(step, choice);
  memory = half_.memory;
}

void SymmetricTask::run(const Buffer* operands, const Buffer& result, const Context& context) const {
  half_.run(operands, result, context);
  const int64_t bands = ceil_div(side_, kBand), tasks = bands * volume(batch_);
  const auto mirror = mirror_for(type_, is_hermitian_);
  share(pool_, tasks, workers_, 8 * workers_, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      int64_t rest = task / bands, offset = 0;
      for (const Dim& dim : batch_) {
        offset += rest % dim.size * dim.stride[kResult];
        rest /= dim.size;
      }
      mirror(result.data + offset * bytes_of(type_), side_, task % bands * kBand, row_stride_,
             column_stride_);
    }
  });
}

StepReport SymmetricTask::report() const {
  StepReport report = half_.report();
  report.kernel += ", symmetric";
  return report;
}

}  // namespace fasteinsum::cpu
