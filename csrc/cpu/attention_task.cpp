#include "cpu/attention_task.h"

#include "cpu/costs.h"
#include "cpu/scratch.h"

namespace fasteinsum::cpu {
namespace {

// Measured on Zen 5, in cycles of one core.
constexpr double kTermOfScores = 0.7, kSoftmaxVector = 9, kBiasVector = 3, kMovedVector = 4,
                 kMatrixOfAttention = 800;
constexpr double kQueryRow = 30;
constexpr double kBackwardFactor = 2.6;
constexpr int64_t kMostKeysInBlock = 256, kLeastPanelsInBlock = 4, kLeastKeysInPart = 256;
constexpr int64_t kItemsPerThread = 4;
constexpr int64_t kMostKeyGradientBytes = 3 << 20, kMostBytesOfParts = 4 << 20;
constexpr double kCostOfTwoPasses = 1.4;  // seven products in place of five

std::vector<int64_t> columns_in(const Attention::Axes& axes, Attention::Tensor tensor) {
  const int64_t count = volume(axes);
  if (count <= 1 || (axes.size() == 1 && axes[0].stride[tensor] == 1)) return {};
  std::vector<int64_t> offsets(count);
  list_offsets(axes, tensor, 0, count, offsets.data());
  return offsets;
}

AttentionPlan outline_of(Attention node) {
  using enum Attention::Tensor;
  const Attention::Axes dot = node.axes_of(Role::Dot), features = node.axes_of(Role::Feature);
  Attention::Axes batch = node.axes_of(Role::Batch), queries = node.axes_of(Role::Query),
                  keys = node.axes_of(Role::Key);
  const int64_t batch_count = volume(batch), query_count = volume(queries), key_count = volume(keys);
  AttentionPlan plan = {std::move(node), std::move(batch), std::move(queries), std::move(keys), batch_count,
                        query_count,     key_count,        volume(dot),        volume(features)};
  for (const Attention::Tensor tensor : {kQuery, kKey, kQueryGradient, kKeyGradient}) {
    if (plan.node.has(tensor)) plan.columns[tensor] = columns_in(dot, tensor);
  }
  for (const Attention::Tensor tensor : {kValue, kOutput, kCotangent, kValueGradient}) {
    if (plan.node.has(tensor)) plan.columns[tensor] = columns_in(features, tensor);
  }
  return plan;
}

double imbalance(int64_t items, int threads) { return double(round_up(items, threads)) / items; }

}  // namespace

AttentionTask::AttentionTask(Attention node, const Machine& machine)
    : plan_(outline_of(std::move(node))), pool_(machine.pool) {
  const int64_t lanes = machine.geometry().lanes(plan_.node.type);
  plan_.has_few_queries = !plan_.node.is_backward() && !plan_.node.options.has_backward &&
                          4 * plan_.query_count <= 3 * lanes && plan_.keys.size() == 1 &&
                          std::min(plan_.depth, plan_.width) >= lanes &&
                          plan_.columns[Attention::kKey].empty() && plan_.columns[Attention::kValue].empty();
  plan_.in_pairs = plan_.node.type == Element::BF16 && machine.pairs_bfloat16 && !plan_.has_few_queries &&
                   machine.geometry().vector_bytes == kAvx512Geometry.vector_bytes;
  const double bytes = double(plan_.batch_count) * (plan_.query_count + plan_.key_count) *
                       (plan_.depth + plan_.width) * bytes_of(plan_.node.type);
  plan_.fetches = bytes > machine.caches.l3 / 4;
  cycles = price(machine);
  workers_ = machine.workers_for(cycles);
  loops_ = attention_loops(plan_, machine.isa);
  // With so many threads that their scratch memory would be too much, blocks shrink first, and then threads
  // go.
  constexpr double kLeastShare = 1.0 / 16;
  for (Machine shared = machine.with_threads(workers_);; shared.block_share /= 2) {
    cut_blocks(shared);
    plan_.node.is_backward() ? share_backward(shared) : share_forward(shared);
    scratch_bytes_ = loops_.scratch_bytes(plan_);
    if (workers_ * scratch_bytes_ + partials_bytes_ <= machine.most_scratch ||
        shared.block_share <= kLeastShare)
      break;
  }
  workers_ = std::clamp<int64_t>((machine.most_scratch - partials_bytes_) / scratch_bytes_, 1, workers_);
  memory.scratch = workers_ * scratch_bytes_ + partials_bytes_;
}

double AttentionTask::price(const Machine& machine) const {
  const double lanes = machine.geometry().lanes(plan_.node.type), queries = plan_.query_count,
               terms = plan_.depth + plan_.width;
  const double positions = plan_.queries[0].size, all = plan_.key_count,
               reached = plan_.node.options.causal >= 0 ? std::min(positions, all) : all;
  const double keys = plan_.node.options.causal >= 0
                          ? std::min(reached, reached * (1 - reached / positions / 2) + lanes)
                          : all;
  const double softmax = kSoftmaxVector + plan_.node.has(Attention::kBias) * kBiasVector;
  const double moving =
      (2 * queries + reached * (plan_.in_pairs ? 1.5 : 1)) * (terms / lanes + 2) * kMovedVector +
      queries * kQueryRow;
  const double multiplying =
      plan_.has_few_queries
          ? queries * keys * (terms * kTermOfScores + 4 * softmax) / lanes
          : std::ceil(queries / lanes) * keys * (terms * kTermOfScores / (1 + plan_.in_pairs) + softmax);
  return plan_.batch_count * (kMatrixOfAttention + moving + multiplying) *
         (plan_.node.is_backward() ? kBackwardFactor : 1);
}

// A panel's scores take half of L1, and a block's queries with their outputs a third of L2.
void AttentionTask::cut_blocks(const Machine& machine) {
  const Geometry& geometry = machine.geometry();
  const int64_t panel_bytes = geometry.tile_vectors * geometry.vector_bytes,
                panel = geometry.tile_vectors * geometry.lanes(plan_.node.type);
  const int64_t copies = plan_.node.is_backward() ? 2 : 1;
  const int64_t most_keys = std::min(machine.caches.l1 / 2 / copies / panel_bytes, kMostKeysInBlock);
  plan_.key_block =
      plan_.has_few_queries
          ? kFewQueriesKeys
          : std::max<int64_t>(even_piece(plan_.key_count, most_keys, 2 * geometry.tile_rows), 1);
  const int64_t room = machine.block_share * machine.caches.l2 / 3;
  const int64_t panels = std::max(room / (copies * (plan_.depth + plan_.width + 1) * panel_bytes),
                                  machine.block_share < 1 ? 1 : kLeastPanelsInBlock);
  plan_.query_block = even_piece(plan_.query_count, panels * panel, panel);
  const int64_t slots = ceil_div(plan_.query_block, panel) * ceil_div(plan_.key_count, plan_.key_block);
  const bool is_shared =
      plan_.batch[0].stride[Attention::kBias] == 0 && plan_.query_block == plan_.query_count;
  plan_.bias_slots = is_shared && slots > 0 && slots * plan_.key_block * panel_bytes <= room ? slots : 1;
}

void AttentionTask::share_forward(const Machine& machine) {
  const int64_t panel = machine.geometry().tile_vectors * machine.geometry().lanes(plan_.node.type),
                wanted = kItemsPerThread * machine.threads;
  const auto is_enough = [&] {
    const int64_t items = plan_.batch_count * plan_.query_blocks() * plan_.key_parts;
    const bool are_equal = plan_.node.options.causal < 0 && plan_.query_count % plan_.query_block == 0;
    return machine.threads == 1 || items >= wanted || (are_equal && items % machine.threads == 0);
  };
  plan_.key_part = plan_.key_count;
  plan_.key_parts = 1;
  if (!is_enough())
    plan_.query_block = std::min(
        plan_.query_block, round_up(ceil_div(plan_.query_count, ceil_div(wanted, plan_.batch_count)), panel));
  const int64_t items = plan_.batch_count * plan_.query_blocks();
  const int64_t bytes_of_part = plan_.batch_count * plan_.query_count * plan_.partial_pitch() *
                                bytes_of(accumulator_of(plan_.node.type));
  const int64_t parts =
      std::min({machine.threads / std::gcd<int64_t>(items, machine.threads), ceil_div(wanted, items),
                plan_.key_count / kLeastKeysInPart, kMostBytesOfParts / bytes_of_part});
  if (!is_enough() && parts > 1) {
    plan_.key_part = round_up(ceil_div(plan_.key_count, parts), plan_.key_block);
    plan_.key_parts = ceil_div(plan_.key_count, plan_.key_part);
  }
  partials_bytes_ = plan_.key_parts > 1 ? plan_.key_parts * bytes_of_part : 0;
}

// One pass takes a matrix at a time, and holds the gradients of all its keys. Two passes need neither.
void AttentionTask::share_backward(const Machine& machine) {
  const int64_t row_bytes =
      (plan_.depth + plan_.width) * bytes_of(accumulator_of(plan_.node.type)) + 2 * kLineBytes;
  int64_t parts = ceil_div(plan_.key_count * row_bytes, kMostKeyGradientBytes * machine.block_share);
  if (imbalance(plan_.batch_count, machine.threads) > kCostOfTwoPasses)
    parts = std::max(parts, ceil_div(kItemsPerThread * machine.threads, plan_.batch_count));
  plan_.key_part = std::min(round_up(ceil_div(plan_.key_count, parts), plan_.key_block), plan_.key_count);
  plan_.key_parts = ceil_div(plan_.key_count, plan_.key_part);
  if (plan_.key_parts == 1) return;
  const int64_t panel = machine.geometry().tile_vectors * machine.geometry().lanes(plan_.node.type);
  plan_.query_block =
      std::min(plan_.query_block,
               round_up(ceil_div(plan_.query_count, ceil_div(machine.threads, plan_.batch_count)), panel));
}

// The last block of a matrix comes first, since under a causal mask it is the longest.
AttentionTask::Units AttentionTask::blocks_of_queries(int64_t key_parts) const {
  return {plan_.batch_count * plan_.query_blocks() * key_parts, 1, [this, key_parts](int64_t unit, int64_t) {
            const int64_t blocks = plan_.query_blocks(),
                          keys = key_parts > 1 ? plan_.key_part : plan_.key_count;
            const int64_t key = unit % key_parts * keys,
                          query = (blocks - 1 - unit / key_parts % blocks) * plan_.query_block;
            return AttentionItem{.matrix = unit / key_parts / blocks,
                                 .queries = {query, std::min(query + plan_.query_block, plan_.query_count)},
                                 .keys = {key, std::min(key + keys, plan_.key_count)},
                                 .for_keys = false};
          }};
}

// The items that add to one part of the bias's gradient are a group, which its copies share.
AttentionTask::Units AttentionTask::parts_of_keys() const {
  const auto lacks = [&](const Attention::Axis& axis) {
    return plan_.node.has(Attention::kBiasGradient) && axis.size > 1 &&
           axis.stride[Attention::kBiasGradient] == 0;
  };
  int64_t matrices = 1;
  for (const Attention::Axis& axis : plan_.batch) matrices *= lacks(axis) ? axis.size : 1;
  const int64_t parts = ranges::any_of(plan_.keys, lacks) ? plan_.key_parts : 1, group = matrices * parts;
  const int64_t copies = std::min(plan_.node.bias_copies, group), each = ceil_div(group, copies),
                apart = plan_.key_parts / parts;
  return {plan_.batch_count / matrices * apart * copies, each,
          [=, this](int64_t unit, int64_t item) -> std::optional<AttentionItem> {
            const int64_t member = unit % copies * each + item, number = unit / copies;
            if (member >= group) return std::nullopt;
            const int64_t key = (number % apart + member % parts) * plan_.key_part;
            return AttentionItem{.matrix = number / apart * matrices + member / parts,
                                 .queries = {0, plan_.query_count},
                                 .keys = {key, std::min(key + plan_.key_part, plan_.key_count)},
                                 .for_queries = plan_.key_parts == 1,
                                 .bias_copy = unit % copies};
          }};
}

void AttentionTask::run_units(const Units& units, void (*loops)(const AttentionPlan&, const AttentionJob&),
                              AttentionJob job, int workers, double cycles_in_all) const {
  constexpr int64_t kGrainsOfThread = 16;
  workers = std::min<int64_t>(workers, units.count);
  share(pool_, units.count, workers, workers * kGrainsOfThread, [&](int64_t, int64_t begin, int64_t end) {
    const Scratch scratch(Scratch::Packing, scratch_bytes_);
    int64_t flat = begin * units.items_in_each;
    const auto next = [&](AttentionItem& item) {
      std::optional<AttentionItem> found;
      for (; !found && flat < end * units.items_in_each; ++flat)
        found = units.find(flat / units.items_in_each, flat % units.items_in_each);
      if (found) item = *found;
      return found.has_value();
    };
    AttentionJob own = job;
    own.scratch = scratch.data();
    own.next = std::ref(next);
    loops(plan_, own);
    if (job.watch) job.watch->advance(cycles_in_all * (end - begin) / units.count);
  });
}

void AttentionTask::run(const Buffer* tensors, const Buffer&, const Context& context) const {
  const Scratch partials(Scratch::PartialSums, partials_bytes_);
  const AttentionJob job = {tensors, nullptr, partials.data(), context.watch, &context.findings->overflow,
                            {}};
  if (plan_.node.is_backward()) {
    run_units(parts_of_keys(), loops_.run, job, workers_, cycles);
    if (plan_.key_parts > 1) run_units(blocks_of_queries(1), loops_.run, job, workers_, 0);
    return;
  }
  run_units(blocks_of_queries(plan_.key_parts), loops_.run, job, workers_, cycles);
  if (plan_.key_parts > 1 && !context.should_stop()) run_units(blocks_of_queries(1), loops_.merge, job, 1, 0);
}

StepReport AttentionTask::report() const {
  std::string kernel = plan_.node.is_backward() ? "attention, backward"
                       : plan_.has_few_queries  ? "attention, few queries"
                                                : "attention";
  if (plan_.key_parts > 1) kernel += ", split keys";
  const Units units = plan_.node.is_backward() ? parts_of_keys() : blocks_of_queries(plan_.key_parts);
  const int workers = std::min<int64_t>(workers_, units.count);
  const double copied = plan_.has_few_queries ? 0
                                              : plan_.batch_count * plan_.query_blocks() * plan_.key_count *
                                                    (plan_.depth + plan_.width);
  return {kernel,
          int64_t(copied * bytes_of(plan_.node.type)),
          memory.scratch,
          1,
          {cycles, workers, imbalance(units.count, workers) / workers}};
}

}  // namespace fasteinsum::cpu
