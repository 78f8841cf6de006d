#include "cpu/kernel.h"

#include "cpu/costs.h"
#include "cpu/scratch.h"
#include "cpu/workers.h"

namespace fasteinsum::cpu {
namespace {

// Below this many products, comparing candidates costs more than the best one could save.
constexpr int64_t kTinyStep = 96;
// Below this many, so does trying other orders than the result's.
constexpr int64_t kSmallStep = 4096;
// Long steps are cut finer than the threads, so that a disturbed core does not hold up the rest.
constexpr double kGrainCycles = 2e6;
constexpr int64_t kGrainsPerWorker = 16;
constexpr int64_t kSplitSumBytes = 1 << 20;

double compute_cycles(const Choice& choice) {
  return std::visit([](const auto& chosen) { return chosen.cycles; }, choice);
}

}  // namespace

std::optional<Choice> price_candidate(const Step& step, const Machine& machine, int index) {
  if (index == 0) return price_stream(step, machine, Form::Scalar, kResult);
  if (index == 1) return price_stream(step, machine, Form::Dot, kResult);
  if (index <= 4) return price_stream(step, machine, Form::Lanes, index == 2 ? kResult : Side(index - 3));
  return price_gemm(step, machine, index % 2 == 0, index <= 6 ? kResult : kRight);
}

Choice choose(const Step& step, const Machine& machine) {
  Choice best = *price_candidate(step, machine, 0);
  const int64_t products = volume(step.dims);
  if (products <= kTinyStep) return best;
  int rows = 0, columns = 0, kept = 0;
  for (const Dim& dim : step.dims) rows += dim.is_row(), columns += dim.is_column(), kept += dim.is_kept();
  // With a single dimension to order, the candidates that differ in their order are the same.
  const bool product = rows > 0 && columns > 0 && kept < step.dims.size();
  if (products <= kSmallStep) rows = columns = kept = 1;
  const bool distinct[kCandidates] = {true,
                                      true,
                                      true,
                                      kept > 1,
                                      kept > 1 && !step.unary,
                                      product,
                                      product,
                                      product && columns > 1,
                                      product && rows > 1};
  for (int index = 1; index < kCandidates; ++index) {
    if (index == 5 && compute_cycles(best) < cost::kGemmCall + cost::kGemmTask) break;
    if (!distinct[index]) continue;
    const std::optional<Choice> candidate = price_candidate(step, machine, index);
    if (candidate && compute_cycles(*candidate) < compute_cycles(best)) best = *candidate;
  }
  return best;
}

double cycles_of(const Step& step, const Choice& choice) {
  return compute_cycles(choice) +
         cost::kCachedByte * (step.bytes(kLeft) + step.bytes(kRight) + step.bytes(kResult));
}

Kernel::Kernel(Step step, const Machine& machine, const Choice& choice)
    : isa_(machine.isa), cycles_(cycles_of(step, choice)), outputs_(footprint(step.dims, kResult)) {
  Machine used = machine;
  used.threads = workers_ = std::clamp<double>(cycles_ / machine.cycles_per_thread, 1, machine.threads);
  if (const auto* gemm = std::get_if<GemmChoice>(&choice)) {
    const GemmPlan& plan = plan_.emplace<GemmPlan>(plan_gemm(step, used, *gemm));
    swapped_ = gemm->swapped, tasks_ = plan.task_count(), sums_ = plan.sum_blocks;
  } else {
    const StreamPlan& plan =
        plan_.emplace<StreamPlan>(plan_stream(step, used, std::get<StreamChoice>(choice), swapped_));
    tasks_ = plan.block_count, sums_ = plan.piece_count;
  }
  types_ = step;

  const Element wide = accumulator_of(step.element[kLeft]);
  const bool unbalanced = round_up(tasks_, workers_) > 1.2 * tasks_;
  const bool small = span_of(step.dims, kResult) == outputs_ && outputs_ * bytes_of(wide) <= kSplitSumBytes;
  if (unbalanced && small && sums_ >= 2 * std::min<int64_t>(workers_, 2 * tasks_)) {
    workers_ = std::min<int64_t>(workers_, sums_);
    Step total;
    static_cast<StepTypes&>(total) = {
        {wide, wide, step.element[kResult]}, {false, false}, true, step.repeats};
    if (outputs_ > 1) total.dims.push_back({outputs_, {1, 0, 1}});
    total.dims.push_back({workers_, {outputs_, 0, 0}});
    used.threads = 1;
    combine_ = std::make_unique<Kernel>(total, used, choose(total, used));
    types_.element[kResult] = wide, types_.repeats = {};
  } else {
    workers_ = std::min<int64_t>(workers_, tasks_);
  }
  grains_ = workers_ * std::clamp<int64_t>(cycles_ / workers_ / kGrainCycles, 1, kGrainsPerWorker);
}

void Kernel::run(const void* left, const void* right, void* result) const {
  if (swapped_) std::swap(left, right);
  const Job job = {types_,
                   std::get_if<StreamPlan>(&plan_),
                   std::get_if<GemmPlan>(&plan_),
                   left,
                   right,
                   result,
                   {0, tasks_},
                   {0, sums_},
                   nullptr};
  if (combine_) return run_split_sum(job);
  share(tasks_, workers_, grains_, [&](int64_t, int64_t begin, int64_t end) {
    Job part = job;
    part.tasks = {begin, end};
    run_share(part);
  });
}

void Kernel::run_split_sum(Job job) const {
  const int64_t bytes = outputs_ * bytes_of(types_.element[kResult]);
  const Scratch partial_sums(Scratch::PartialSums, workers_ * bytes);
  char* partials = partial_sums.data();
  share(sums_, workers_, workers_, [&](int64_t worker, int64_t begin, int64_t end) {
    Job part = job;
    part.sums = {begin, end}, part.result = partials + worker * bytes;
    run_share(part);
  });
  combine_->run(partials, nullptr, job.result);
}

void Kernel::run_share(Job job) const {
  const Scratch packing(Scratch::Packing, job.gemm ? job.gemm->scratch_bytes : 0);
  job.scratch = packing.data();
  isa_->run(job);
}

StepReport Kernel::report() const {
  StepReport report;
  if (const auto* gemm = std::get_if<GemmPlan>(&plan_)) {
    report = {gemm->group > 1 ? "gemm, grouped" : "gemm", gemm->copied_bytes, workers_ * gemm->scratch_bytes};
  } else {
    constexpr const char* kNames[] = {"scalar", "dot", "lanes"};
    report.kernel = kNames[static_cast<int>(std::get<StreamPlan>(plan_).form)];
  }
  if (combine_) {
    report.kernel += ", split sum";
    report.scratch_bytes += workers_ * outputs_ * bytes_of(types_.element[kResult]);
  }
  return report;
}

}  // namespace fasteinsum::cpu
