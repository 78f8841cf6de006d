#include "cpu/fused_task.h"

#include "cpu/scratch.h"

namespace fasteinsum::cpu {
namespace {

constexpr int64_t kSliceGrainsPerWorker = 8;
constexpr double kCyclesBetweenPolls = 1e8;

struct Core final : Processor {
  explicit Core(const Machine& machine) : Processor(machine.with_threads(1)) {}
  std::map<int, Fusion> fuse(const Tree&, bool) const override { return {}; }
};

}  // namespace

FusedTask::FusedTask(const Tree& tree, const FusedSteps& steps, const Machine& machine,
                     std::vector<PlanRow>* rows)
    : pool_(machine.pool), count_(steps.count(tree)), workers_(std::min<int64_t>(machine.threads, count_)) {
  std::vector<int> tensors = steps.inputs;
  tensors.push_back(steps.members[0]);
  for (auto cut = steps.cuts.rbegin(); cut != steps.cuts.rend(); ++cut) {
    cuts_.push_back({ceil_div(tree.sizes[cut->label], cut->extent), {}});
    for (int tensor : tensors) {
      const Node& node = tree.nodes[tensor];
      cuts_.back().byte_strides.push_back(node.stride_of(cut->label) * cut->extent * bytes_of(node.type));
    }
  }
  const Core core(machine);
  const auto [label, extent] = steps.cuts.back();
  full_ = Program(steps.slice(tree, extent, core), core, rows);
  if (const int64_t rest = tree.sizes[label] % extent) last_.emplace(steps.slice(tree, rest, core), core);
  cycles = count_ * full_.cycles();
  if (!rows) return;
  const double last = last_ ? last_->cycles() / full_.cycles() : 1;
  const double busiest = busiest_part(count_, workers_, workers_ * kSliceGrainsPerWorker, [&](int64_t slice) {
    return (slice + 1) % cuts_[0].count == 0 ? last : 1;
  });
  for (PlanRow& row : *rows) {
    row.slices = count_;
    row.copied_bytes *= count_;
    row.scratch_bytes *= workers_;

    row.live_bytes *= workers_;
    row.sharing = {row.sharing.cycles * count_, workers_, busiest};
  }
}

void FusedTask::run_slices(const Buffer* operands, const Buffer& result, Context context,
                           Range slices) const {
  context.poll = Context().poll;
  const Scratch arena(Scratch::SliceIntermediates,
                      std::max(full_.arena_bytes(), last_ ? last_->arena_bytes() : 0));
  ArenaWorkspace workspace(arena.data());
  std::vector<Buffer> parts(cuts_[0].byte_strides.size());
  for (int64_t slice = slices.begin; slice < slices.end; ++slice) {
    std::copy_n(operands, parts.size() - 1, parts.begin());
    parts.back() = result;
    for (int64_t rest = slice; const Cut& cut : cuts_) {
      for (size_t i = 0; i < parts.size(); ++i) parts[i].data += rest % cut.count * cut.byte_strides[i];
      rest /= cut.count;
    }
    const Program& program = last_ && slice % cuts_[0].count == cuts_[0].count - 1 ? *last_ : full_;
    program.run(parts.data(), parts.back(), workspace, context);
  }
}

void FusedTask::run(const Buffer* operands, const Buffer& result, const Context& context) const {
  const int64_t round = workers_ * std::max<int64_t>(1, kCyclesBetweenPolls / full_.cycles());
  for (int64_t first = 0; first < count_; first += round) {
    if (first > 0) context.poll();
    share(pool_, std::min(round, count_ - first), workers_, workers_ * kSliceGrainsPerWorker,
          [&](int64_t, int64_t begin, int64_t end) {
            run_slices(operands, result, context, {first + begin, first + end});
          });
  }
}

}  // namespace fasteinsum::cpu
