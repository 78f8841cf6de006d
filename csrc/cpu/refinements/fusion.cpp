#include "cpu/refinements/fusion.h"

#include "cpu/costs.h"
#include "cpu/scratch.h"

namespace fasteinsum::cpu {
namespace {

constexpr size_t kMostMembers = 48;  // bounds the search on long chains
constexpr size_t kKeptLabelsTried = 3, kSummedLabelsTried = 2;
constexpr double kSliceCycles = 150;
constexpr double kRunCycles = 100;             // until the first line of a run has come from memory
constexpr int64_t kMostTotalBytes = 16 << 20;  // of all threads together, where slices cut a sum

double price_members(const Tree& tree, const std::vector<int>& members, int root, const Device& device) {
  double cycles = 0;
  for (int node : members)
    cycles += device.price(tree.step(node)) + (node == root ? 0 : device.price_keeping(tree.bytes(node)));
  return cycles;
}

FusedSteps gather_members(const Tree& tree, int root, int label) {
  FusedSteps steps;
  steps.members = {root};
  steps.cut_a_sum = tree.nodes[root].stride_of(label) == 0;
  for (size_t i = 0; i < steps.members.size(); ++i) {
    const Node& node = tree.nodes[steps.members[i]];
    for (int child : {node.left, node.right}) {
      if (child < 0) continue;
      const bool joins = child >= tree.inputs && tree.nodes[child].stride_of(label) != 0 &&
                         steps.members.size() < kMostMembers;
      (joins ? steps.members : steps.inputs).push_back(child);
    }
  }
  return steps;
}

// The labels that a step sums, with their strides in its larger operand.
std::vector<Axis> summed_axes(const Tree& tree, int index) {
  const Node& node = tree.nodes[index];
  std::vector<Axis> axes = tree.nodes[tree.larger_operand(index)].axes;
  std::erase_if(axes, [&](const Axis& axis) { return node.stride_of(axis.label) != 0; });
  return axes;
}

// Cuts `label`, and then the root's other labels of its kind from the outside in, until intermediates fit in
// `room`.
bool choose_cuts(FusedSteps& steps, const Tree& tree, int label, int64_t room, const Machine& machine) {
  const int root = steps.members[0];
  const std::span<const int> inner = std::span(steps.members).subspan(1);
  int64_t largest = 0;
  for (int node : inner) largest = std::max(largest, tree.bytes(node));
  std::vector<Axis> axes = steps.cut_a_sum ? summed_axes(tree, root) : tree.nodes[root].axes;
  ranges::sort(axes, std::greater{},
               [&](const Axis& axis) { return std::pair(axis.label == label, axis.distance()); });

  int64_t wanted = round_up(std::max<int64_t>(ceil_div(largest, room), 2 * machine.threads), machine.threads);
  steps.cuts.clear();
  for (const Axis& axis : axes) {
    const auto holds = [&](int node) { return tree.nodes[node].stride_of(axis.label) != 0; };
    if (wanted <= 1 || !ranges::all_of(inner, holds)) continue;
    const int64_t size = tree.sizes[axis.label], extent = ceil_div(size, wanted);
    steps.cuts.push_back({axis.label, extent > 16 ? round_up(extent, 16) : extent});
    if (extent > 1) break;
    wanted = ceil_div(wanted, size);
  }
  return wanted <= 2 || steps.cuts.back().extent > 1;
}

// Of the axes that a large operand of the root has: the outermost, which makes the most contiguous slices,
// and then the longest, which make the finest.
void add_labels_to_try(std::vector<Axis> axes, size_t most, const Tree& tree, const std::vector<int>& large,
                       Labels& labels) {
  std::erase_if(axes, [&](const Axis& axis) {
    return ranges::none_of(large, [&](int child) { return tree.nodes[child].stride_of(axis.label) != 0; });
  });
  if (axes.empty()) return;
  ranges::sort(axes, std::greater{}, &Axis::distance);
  ranges::stable_sort(std::span(axes).subspan(1), std::greater{},
                      [&](const Axis& axis) { return tree.sizes[axis.label]; });
  for (size_t i = 0; i < std::min(axes.size(), most); ++i) labels.push_back(axes[i].label);
}

// Slices add to a total by scaling, which bools and semirings do not have.
bool can_cut_sum(const Tree& tree, int root, const Machine& machine) {
  const Element type = tree.nodes[root].type;
  return tree.semiring == Semiring::Plain && type != Element::Bool &&
         machine.threads * tree.elements(root) * bytes_of(accumulator_of(type)) <= kMostTotalBytes;
}

// The bytes that lie together in memory, with the gaps between neighbouring elements.
int64_t run_bytes(const Tree& slice, const Node& node) {
  std::vector<Axis> axes = node.axes;
  ranges::sort(axes, {}, &Axis::distance);
  const int64_t item = bytes_of(node.type);
  int64_t run = item;
  for (const Axis& axis : axes) {
    if (axis.distance() * item > std::max(run, kLineBytes)) break;
    run = axis.distance() * item * slice.sizes[axis.label];
  }
  return run;
}

// A cut through the cache lines of a tensor fetches them once for every slice. Even whole lines come slowly
// unless enough follow each other for the hardware to prefetch them.
double price_broken_lines(const Tree& slice, const Cut& last, const Machine& machine) {
  double cycles = 0;
  for (int outer = 0; outer <= slice.root; ++outer) {
    const Node& node = slice.nodes[outer];
    if (node.whole_bytes <= slice.bytes(outer)) continue;  // it is not cut
    const int64_t item = bytes_of(node.type);
    int64_t least = kLineBytes;
    for (const Axis& kept : node.axes) least = std::min(least, kept.distance() * item);
    const int64_t run = least == item && node.stride_of(last.label) == 1 ? last.extent * item : kLineBytes;
    const double waste = std::max(double(least) / item, double(kLineBytes) / run) - 1;
    cycles += waste * slice.bytes(outer) * cost::kMemoryByte;
    if (node.whole_bytes > machine.caches.l3 / 4)
      cycles += kRunCycles * slice.bytes(outer) / std::max(run_bytes(slice, node), kLineBytes);
  }
  return cycles;
}

double price_slices(const FusedSteps& steps, const Tree& tree, const Processor& processor) {
  const Cut& last = steps.cuts.back();
  const Tree slice = steps.slice(tree, last.extent, processor);
  double each = price_members(slice, slice.order(), slice.root, processor) +
                kSliceCycles * steps.members.size() + price_broken_lines(slice, last, processor.machine());
  if (steps.cut_a_sum)
    each += cost::kCachedByte * slice.bytes(slice.root) + processor.price_keeping(slice.bytes(slice.root));
  const int64_t size = tree.sizes[last.label];
  return each * round_up(steps.count(tree), processor.machine().threads) * size / round_up(size, last.extent);
}

// What a thread adds its slices to: dense, in the result's order, and in the type that sums are kept in.
void make_total(Tree& tree, int node) {
  Node& total = tree.nodes[node];
  total.type = accumulator_of(total.type);
  total.repeats = {};
  total.scaled = true;
  ranges::sort(total.axes, std::greater{}, &Axis::distance);
  tree.lay_out_densely(node);
}

}  // namespace

int64_t FusedSteps::count(const Tree& tree) const {
  int64_t slices = 1;
  for (const Cut& cut : cuts) slices *= ceil_div(tree.sizes[cut.label], cut.extent);
  return slices;
}

Tree FusedSteps::slice(const Tree& tree, int64_t last_extent, const Processor& processor) const {
  Tree part;
  part.sizes = tree.sizes;
  part.semiring = tree.semiring;
  part.split_from = tree.split_from;
  for (const Cut& cut : cuts) part.sizes[cut.label] = &cut == &cuts.back() ? last_extent : 1;
  std::vector<int> old = inputs;
  old.insert(old.end(), members.begin(), members.end());
  part.root = part.inputs = inputs.size();
  for (int index : old) {
    Node& node = part.nodes.emplace_back(tree.nodes[index]);
    std::erase_if(node.axes, [&](const Axis& axis) { return part.sizes[axis.label] == 1; });
    const int position = part.nodes.size() - 1;
    node.fixed = position <= part.root;
    node.twin = -1;  // their slices may start apart
    if (node.fixed) node.whole_bytes = tree.bytes(index);
    for (int* child : {&node.left, &node.right})
      *child = position < part.root || *child < 0 ? -1 : ranges::find(old, *child) - old.begin();
  }
  if (cut_a_sum) make_total(part, part.root);
  choose_layouts(part, processor.pricing());
  return part;
}

std::optional<FusedSteps> find_fused_steps(const Tree& tree, int root, const Processor& processor,
                                           int64_t& priced) {
  const Machine& machine = processor.machine();
  std::vector<int> large;
  for (int child : {tree.nodes[root].left, tree.nodes[root].right}) {
    if (child >= tree.inputs && tree.bytes(child) > machine.caches.l2) large.push_back(child);
  }
  if (large.empty()) return std::nullopt;
  Labels labels;
  add_labels_to_try(tree.nodes[root].axes, kKeptLabelsTried, tree, large, labels);
  if (can_cut_sum(tree, root, machine))
    add_labels_to_try(summed_axes(tree, root), kSummedLabelsTried, tree, large, labels);

  std::optional<FusedSteps> best;
  double most_saved = 0;
  for (int label : labels) {
    FusedSteps steps = gather_members(tree, root, label);
    priced += steps.members.size();
    const double whole = price_members(tree, steps.members, root, processor);
    for (int64_t room : {machine.caches.l2 / 4, machine.caches.l2 * 2, machine.caches.l2 * 8}) {
      if (!choose_cuts(steps, tree, label, room, machine)) continue;
      if (const double saved = whole - price_slices(steps, tree, processor); saved > most_saved) {
        most_saved = saved;
        best = steps;
      }
    }
  }
  return best;
}

namespace {

constexpr int64_t kSliceGrainsPerWorker = 8;

struct Core final : Processor {
  explicit Core(const Machine& machine) : Processor(machine.with_threads(1)) {}
  std::map<int, Fusion> fuse(const Tree&, bool) const override { return {}; }
};

Slices slices_of(const Tree& tree, const FusedSteps& steps, const Core& core, std::vector<PlanRow>* rows) {
  const SliceGrid grid({steps.cuts.rbegin(), steps.cuts.rend()}, tree.sizes);
  std::vector<int> nodes = steps.inputs;
  nodes.push_back(steps.members[0]);
  std::vector<Slices::Tensor> tensors;
  for (int node : nodes) {
    Sizes strides;
    for (const Cut& cut : grid.cuts()) strides.push_back(tree.nodes[node].stride_of(cut.label));
    tensors.push_back({tree.nodes[node].type, std::move(strides)});
  }
  std::vector<Slices::Programs> by_shape;
  for (int shape = 0; shape < grid.shapes(); ++shape) {
    const Tree slice = steps.slice(tree, grid.sizes_in(shape)[steps.cuts.back().label], core);
    by_shape.push_back({Program(slice, core, shape == 0 ? rows : nullptr)});
  }
  return {grid, std::move(tensors), std::move(by_shape),
          steps.cut_a_sum ? Combining::OntoResult : Combining::SideBySide};
}

}  // namespace

FusedTask::FusedTask(const Tree& tree, const FusedSteps& steps, const Processor& processor,
                     std::vector<PlanRow>* rows)
    : slices_(slices_of(tree, steps, Core(processor.machine()), rows)),
      pool_(processor.machine().pool),
      count_(slices_.grid().count()),
      workers_(std::min<int64_t>(processor.machine().threads, count_)) {
  const Program& whole_slice = slices_.programs(0).slice;
  cycles = count_ * whole_slice.cycles();
  if (steps.cut_a_sum) plan_totals(tree, steps.members[0], processor);
  memory = {workers_ * (whole_slice.arena_bytes() + total_bytes_),
            workers_ * whole_slice.footprint().scratch};
  if (rows) describe(*rows);
}

void FusedTask::plan_totals(const Tree& tree, int root, const Processor& processor) {
  const Node& result = tree.nodes[root];
  Tree alone = {.sizes = tree.sizes, .nodes = {result}, .split_from = {}};
  make_total(alone, 0);
  const Node& total = alone.nodes[0];
  total_bytes_ = round_up(alone.bytes(0), kLineBytes);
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
  const auto weight = [&](int64_t slice) {
    return slices_.programs(slices_.grid().locate(slice, [](size_t, int64_t) {})).slice.cycles();
  };
  const double busiest =
      busiest_part(count_, workers_, workers_ * (add_totals_ ? 1 : kSliceGrainsPerWorker), weight);
  for (PlanRow& row : rows) {
    row.repeat(count_, count_);
    row.scratch_bytes *= workers_;
    row.live_bytes = workers_ * (row.live_bytes + total_bytes_);
    row.sharing = {row.sharing.cycles, workers_, busiest};
  }
}

void FusedTask::run_slices(const Buffer* operands, const Buffer& result, const Context& context,
                           Range slices) const {
  const Scratch arena(Scratch::SliceIntermediates, slices_.needs().arena_bytes);
  ArenaWorkspace workspace(arena.data());
  slices_.run(operands, result, workspace, context, slices.begin, slices.end);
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
