#include "cpu/task.h"

#include "cpu/scratch.h"

namespace fasteinsum::cpu {
namespace {

// Long steps are cut finer than the threads, so that a disturbed core does not hold up the rest.
constexpr double kGrainCycles = 2e6;
constexpr int64_t kGrainsPerWorker = 16;
constexpr int64_t kSplitSumBytes = 1 << 20;
constexpr double kMostImbalance = 1.2;
constexpr double kCyclesWorthWatching = 2e7;

alignas(16) constexpr char kZero[16] = {};  // in every element type

}  // namespace

KernelTask::KernelTask(Step step, const Machine& machine, const Choice& choice, bool may_split_sum)
    : pool_(machine.pool), is_empty_sum_(step.repeats.never()), outputs_(footprint(step.dims, kResult)) {
  cycles = choice.cycles;
  if (is_empty_sum_) step.repeats = {};
  is_copy_ = step.unary && outputs_ == volume(step.dims);
  workers_ = std::clamp<double>(cycles / machine.cycles_per_thread, 1, machine.threads);
  kernel_ = choice.row->family->plan(step, machine.with_threads(workers_), choice.row->variant);
  types_ = step;
  const bool splits = may_split_sum && should_split_sum(step);
  workers_ = std::min<int64_t>(workers_, splits ? kernel_->pieces : kernel_->blocks);
  if (splits) split_sum(machine);
  const int64_t least_grains = step.triangular ? kGrainsPerWorker : 1;  // since its blocks are unequal
  grains_ = workers_ * std::clamp<int64_t>(cycles / workers_ / kGrainCycles, least_grains, kGrainsPerWorker);
  memory.scratch =
      workers_ * (kernel_->scratch_bytes + (splits ? outputs_ * bytes_of(types_.element[kResult]) : 0));
}

bool KernelTask::should_split_sum(const Step& step) const {
  const int64_t blocks = kernel_->blocks, wide_bytes = bytes_of(accumulator_of(step.element[kLeft]));
  return round_up(blocks, workers_) > kMostImbalance * blocks && span_of(step.dims, kResult) == outputs_ &&
         !has_negative_stride(step.dims, kResult) && outputs_ * wide_bytes <= kSplitSumBytes &&
         kernel_->pieces >= 2 * std::min<int64_t>(workers_, 2 * blocks);
}

void KernelTask::split_sum(const Machine& machine) {
  const Element wide = accumulator_of(types_.element[kLeft]);
  Step total;
  static_cast<StepTypes&>(total) = {{wide, wide, types_.element[kResult]},
                                    {false, false},
                                    true,
                                    types_.repeats,
                                    types_.semiring,
                                    types_.scaled};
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

}  // namespace fasteinsum::cpu
