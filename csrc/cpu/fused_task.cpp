#include "cpu/fused_task.h"

#include "cpu/scratch.h"

namespace fasteinsum::cpu {
namespace {

constexpr int64_t kSliceGrainsPerWorker = 8;

struct Core final : Processor {
  explicit Core(const Machine& machine) : Processor(machine.with_threads(1)) {}
  std::map<int, Fusion> fuse(const Tree&, bool) const override { return {}; }
};

}  // namespace

FusedTask::FusedTask(const Tree& tree, const FusedSteps& steps, const Processor& processor,
                     std::vector<PlanRow>* rows)
    : pool_(processor.machine().pool),
      count_(steps.count(tree)),
      workers_(std::min<int64_t>(processor.machine().threads, count_)) {
  list_cuts(tree, steps);
  const Core core(processor.machine());
  const auto [label, extent] = steps.cuts.back();
  const Tree slice = steps.slice(tree, extent, core);
  full_ = Program(slice, core, rows);
  if (const int64_t rest = tree.sizes[label] % extent) last_.emplace(steps.slice(tree, rest, core), core);
  cycles = count_ * full_.cycles();
  if (steps.cut_a_sum) plan_totals(tree, slice, steps.members[0], processor);
  memory = {workers_ * (full_.arena_bytes() + total_bytes_), workers_ * full_.footprint().scratch};
  if (rows) describe(*rows);
}

void FusedTask::list_cuts(const Tree& tree, const FusedSteps& steps) {
  std::vector<int> tensors = steps.inputs;
  tensors.push_back(steps.members[0]);
  for (auto cut = steps.cuts.rbegin(); cut != steps.cuts.rend(); ++cut) {
    cuts_.push_back({ceil_div(tree.sizes[cut->label], cut->extent), {}});
    for (int tensor : tensors) {
      const Node& node = tree.nodes[tensor];
      cuts_.back().byte_strides.push_back(node.stride_of(cut->label) * cut->extent * bytes_of(node.type));
    }
  }
}

void FusedTask::plan_totals(const Tree& tree, const Tree& slice, int root, const Processor& processor) {
  const Node &result = tree.nodes[root], &total = slice.nodes[slice.root];
  total_bytes_ = round_up(slice.bytes(slice.root), kLineBytes);
  Step step;
  step.element = {total.type, total.type, result.type};
  step.unary = true;
  step.repeats = result.repeats;
  step.scaled = result.scaled;
  step.check = std::min(result.check, RangeCheck::Overflow);
  for (const Axis& axis : result.axes)
    step.dims.push_back({tree.sizes[axis.label], {total.stride_of(axis.label), 0, axis.stride}});
  if (workers_ > 1) step.dims.push_back({workers_, {total_bytes_ / bytes_of(total.type), 0, 0}});
  fuse(step.dims);
  add_totals_ = processor.compile(step);
  cycles += add_totals_->cycles;
}

void FusedTask::describe(std::vector<PlanRow>& rows) const {
  const double last = last_ ? last_->cycles() / full_.cycles() : 1;
  const auto weight = [&](int64_t slice) { return (slice + 1) % cuts_[0].count == 0 ? last : 1; };
  const double busiest =
      busiest_part(count_, workers_, workers_ * (add_totals_ ? 1 : kSliceGrainsPerWorker), weight);
  for (PlanRow& row : rows) {
    row.repeat(count_, count_);
    row.scratch_bytes *= workers_;
    row.live_bytes = workers_ * (row.live_bytes + total_bytes_);
    row.sharing = {row.sharing.cycles, workers_, busiest};
  }
}

void FusedTask::run_slices(const Buffer* operands, const Buffer& result, Context context,
                           Range slices) const {
  const Scratch arena(Scratch::SliceIntermediates,
                      std::max(full_.arena_bytes(), last_ ? last_->arena_bytes() : 0));
  ArenaWorkspace workspace(arena.data());
  std::vector<Buffer> parts(cuts_[0].byte_strides.size());
  Scaling onto_total;
  if (add_totals_) context.scaling = &onto_total;
  for (int64_t slice = slices.begin; slice < slices.end && !context.should_stop(); ++slice) {
    std::copy_n(operands, parts.size() - 1, parts.begin());
    parts.back() = result;
    for (int64_t rest = slice; const Cut& cut : cuts_) {
      for (size_t i = 0; i < parts.size(); ++i) parts[i].data += rest % cut.count * cut.byte_strides[i];
      rest /= cut.count;
    }
    const Program& program = last_ && slice % cuts_[0].count == cuts_[0].count - 1 ? *last_ : full_;
    program.run(parts.data(), parts.back(), workspace, context);
    onto_total = {.beta = 1, .whole_beta = 1};
  }
}

void FusedTask::run(const Buffer* operands, const Buffer& result, const Context& context) const {
  if (!add_totals_) {
    return share(
        pool_, count_, workers_, workers_ * kSliceGrainsPerWorker,
        [&](int64_t, int64_t begin, int64_t end) { run_slices(operands, result, context, {begin, end}); });
  }
  const Scratch sums(Scratch::SliceTotals, workers_ * total_bytes_);
  const Buffer totals = {sums.data()};
  share(pool_, count_, workers_, workers_, [&](int64_t worker, int64_t begin, int64_t end) {
    run_slices(operands, {totals.data + worker * total_bytes_}, context, {begin, end});
  });
  if (!context.should_stop()) add_totals_->run(&totals, result, context);
}

}  // namespace fasteinsum::cpu
