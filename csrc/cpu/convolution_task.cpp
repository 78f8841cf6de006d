#include "cpu/convolution_task.h"

#include <numeric>

#include "cpu/scratch.h"

namespace fasteinsum::cpu {
namespace {

// Measured on Zen 5, in cycles of one core.
constexpr double kFilterTerm = 0.75, kLeastTerm = 2;  // of a vector, for each filter and for all together
constexpr double kPairedTerm = 0.62;
constexpr double kDotTerm = 1.1, kDotEnd = 7;
constexpr double kCopiedVector = 6, kCopiedRun = 13, kTurnedVector = 18, kGatheredNumber = 2.5,
                 kReadWeight = 0.5;
constexpr double kInputTransform = 70, kResultTransform = 65, kWeightTransform = 80;  // of a vector
constexpr double kConvolutionItem = 1500, kMappedPlane = 100, kAddedVector = 4, kUnfoldedVector = 3;

constexpr int64_t kMostConvolvedTerms = 288, kMostWinogradChannels = 64, kMostItemRows = 64;
constexpr int64_t kMostUnfoldedRows = 512, kLeastUnfoldedFilters = 32;
constexpr int64_t kMostBytesOfGradients = 4 << 20;

bool suits_winograd(const Convolution& node, int64_t lanes) {
  const auto is_plain = [](const Convolution::Axis& axis) {
    return axis.taps == 3 && axis.step == 1 && axis.dilation == 1;
  };
  return !node.is_for_weights && is_plain(node.axes[0]) && is_plain(node.axes[1]) && node.axes[2].taps == 1 &&
         node.input_channels >= std::max<int64_t>(lanes, 8);
}

bool suits_unfolding(const Convolution& node) {
  return !node.is_for_weights && node.output_channels >= kLeastUnfoldedFilters && node.taps() > 0;
}

bool may_pair(const Convolution& node, const Machine& machine) {
  return node.type == Element::BF16 && machine.pairs_bfloat16 && machine.isa == Isa::Avx512 &&
         node.input_channels % 2 == 0 && node.filter_stride % 2 == 0;
}

int64_t items_for_each_block(const ConvolutionPlan& plan) {
  const Convolution& node = plan.node;
  return ceil_div(node.groups, plan.groups_in_item) * ceil_div(node.output_channels, plan.filters_in_item) *
         (node.is_for_weights ? ceil_div(node.input_channels, plan.channels_at_once) : 1);
}
int64_t items_of(const ConvolutionPlan& plan) {
  return items_for_each_block(plan) * (plan.node.is_for_weights ? plan.parts : plan.block_count());
}

// Tries blocks of several shapes by each method, and keeps the cheapest.
class BlockSearch {
  using enum ConvolutionPlan::Method;

 public:
  BlockSearch(const Convolution& node, const Machine& machine)
      : machine_(machine),
        lanes_(machine.geometry().lanes(node.type)),
        real_bytes_(bytes_of(accumulator_of(node.type))),
        trial_{node} {
    for (int a = 0; a < Convolution::kAxes; ++a) {
      Convolution::Axis& axis = trial_.node.axes[a];
      // With one output any step will do, and this one leaves no gaps between the columns of several images.
      if (axis.outputs == 1) axis.step = std::max<int64_t>(axis.taps - 1, 0) * axis.dilation + 1;
      std::vector<int64_t>& phases = trial_.phases[a];
      // Remainders repeat from the first that comes again.
      for (int64_t tap = 0; tap == 0 || (tap < axis.taps && tap * axis.dilation % axis.step != 0); ++tap)
        phases.push_back(tap * axis.dilation % axis.step);
      trial_.planes *= phases.size();
    }
    trial_.tap_in_weights =
        offsets_of_taps([&](int a, int64_t tap) { return tap * node.axes[a].tap_stride; });
    int64_t expected = 0;
    trial_.has_adjacent_weights =
        ranges::all_of(trial_.tap_in_weights, [&](int64_t offset) { return offset == expected++; }) &&
        (node.input_channels == 1 || node.channel_stride == node.taps());
    trial_.has_weights_in_place = trial_.has_adjacent_weights && !is_half(node.type);
    trial_.may_pair = may_pair(node, machine);
  }

  ConvolutionPlan find(bool may_be_winograd) {
    const Convolution& node = trial_.node;
    for (const int64_t vectors : {6, 12, 24, 64}) try_outputs(Direct, vectors * lanes_, vectors * lanes_);
    for (const int64_t vectors : {6, 12}) {
      if (suits_unfolding(node) && trial_.has_adjacent_weights)
        try_outputs(Unfolded, vectors * lanes_, vectors * lanes_);
    }
    for (const int64_t side : {2 * lanes_, 4 * lanes_, 8 * lanes_}) {
      if (side < node.axes[0].outputs && node.axes[1].outputs > 1) try_outputs(Direct, side, 32 * lanes_);
    }
    for (const int64_t width : {2 * lanes_, 4 * lanes_, 6 * lanes_}) {
      for (const int64_t vectors : {3, 4, 6, 8}) {
        if (may_be_winograd && suits_winograd(node, lanes_))
          try_outputs(Winograd, width, 4 * vectors * lanes_);
      }
    }
    trial_.method = best_method_;
    lay_out(best_block_);
    trial_.tap_in_patch = offsets_of_taps([&](int a, int64_t tap) {
      int64_t planes_inside = 1;
      for (int inner = 0; inner < a; ++inner) planes_inside *= trial_.phases[inner].size();
      return int64_t(tap % trial_.phases[a].size()) * planes_inside * trial_.plane +
             tap * node.axes[a].dilation / node.axes[a].step * trial_.pitch[a];
    });
    return std::move(trial_);
  }
  double cycles() const { return least_; }

 private:
  // With the innermost axis running fastest.
  template <class Offset>
  std::vector<int64_t> offsets_of_taps(const Offset& offset_along) const {
    std::vector<int64_t> offsets(trial_.node.taps());
    for (int64_t flat = 0; int64_t& offset : offsets) {
      for (int64_t a = 0, rest = flat++; a < Convolution::kAxes; rest /= trial_.node.axes[a++].taps)
        offset += offset_along(a, rest % trial_.node.axes[a].taps);
    }
    return offsets;
  }

  // Blocks that are at most this wide, with at most this many outputs. Each further axis may waste more than
  // it saves.
  void try_outputs(ConvolutionPlan::Method method, int64_t width, int64_t outputs) {
    trial_.method = method;
    const int64_t side = method == Winograd ? 2 : 1;
    Extents block = {side, side, 1, 1};  // the least, of which it stays a multiple
    for (int a = 0; a < Convolution::kAxes && outputs >= block[a]; outputs /= block[a++]) {
      const int64_t size = round_up(trial_.node.axes[a].outputs, block[a]);
      if (a > 0 && size == block[a]) continue;
      block[a] = even_piece(size, (a == 0 ? width : outputs) / block[a] * block[a],
                            a == 0 ? block[a] * lanes_ : block[a]);
      lay_out(block);
      if (const double cycles = price(); cycles < least_)
        std::tie(least_, best_block_, best_method_) = std::tie(cycles, block, method);
    }
  }

  void lay_out(const Extents& block) {
    ConvolutionPlan& plan = trial_;
    const Convolution& node = plan.node;
    plan.block = block;
    plan.plane = plan.columns = 1;
    for (int a = 0; a < Convolution::kAxes; ++a) {
      const Convolution::Axis& axis = node.axes[a];
      plan.blocks[a] = ceil_div(axis.outputs, block[a]);
      plan.plane_shape[a] = block[a] + std::max<int64_t>(axis.taps - 1, 0) * axis.dilation / axis.step;
      plan.pitch[a] = std::exchange(plan.plane, plan.plane * plan.plane_shape[a]);
      plan.columns += (block[a] - 1) * plan.pitch[a];
    }
    const int64_t numbers = machine_.caches.l2 / real_bytes_, patch = plan.planes * plan.plane,
                  taps = std::max<int64_t>(node.taps(), 1);
    const int64_t terms_in_row = 1 + plan.is_in_pairs();
    const int64_t most_terms = plan.is_unfolded()
                                   ? std::min(kMostUnfoldedRows, numbers / 4 / plan.outputs()) * terms_in_row
                                   : kMostConvolvedTerms;
    const int64_t most_channels =
        plan.is_winograd() ? kMostWinogradChannels : std::min(most_terms / taps, numbers / 4 / patch);
    // Channels that are adjacent in the input are read by whole vectors.
    const int64_t multiple =
        plan.is_winograd() || (node.input_stride == 1 && 4 * most_channels >= lanes_) ? lanes_ : terms_in_row;
    plan.channels_at_once =
        even_piece(node.input_channels, std::max(most_channels / multiple, int64_t(1)) * multiple, multiple);
    // The last piece of the channels needs a whole vector too.
    while (plan.is_winograd() && (node.input_channels - 1) % plan.channels_at_once + 1 < lanes_)
      ++plan.channels_at_once;
    const int64_t most_filters = plan.is_winograd()
                                     ? numbers / (kWinogradPoints * round_up(plan.tiles(), lanes_))
                                     : numbers / 4 / round_up(plan.columns, lanes_);
    plan.filters_in_item =
        even_piece(node.output_channels, std::max(most_filters, kWinogradFilters), kWinogradFilters);
    // Small groups go together, as many as fit the cache. If they are adjacent, a vector of them is best.
    const bool takes_groups = plan.method == Direct && plan.channels_at_once == node.input_channels &&
                              plan.filters_in_item == node.output_channels;
    const int64_t most_rows = std::clamp(
        numbers / 4 / patch, std::min<int64_t>(node.input_stride == 1 ? lanes_ : 1, numbers / patch + 1),
        kMostItemRows);
    plan.groups_in_item =
        takes_groups ? even_piece(node.groups,
                                  std::max<int64_t>(
                                      most_rows / std::max(node.input_channels, node.output_channels), 1),
                                  node.input_stride == 1 && most_rows >= lanes_ &&
                                          node.input_channels * node.output_channels == 1
                                      ? lanes_
                                      : 1)
                     : 1;

    // Threads first share the blocks, and then the filters.
    const int64_t gradient_bytes =
        node.groups * node.output_channels * node.input_channels * taps * real_bytes_;
    plan.parts =
        !node.is_for_weights
            ? 1
            : std::clamp<int64_t>(std::min(kMostBytesOfGradients / gradient_bytes, plan.block_count()), 1,
                                  machine_.threads);
    if (const int64_t items = items_of(plan); items < 4 * machine_.threads && plan.groups_in_item == 1) {
      const int64_t cuts = std::min<int64_t>(machine_.threads / std::gcd<int64_t>(items, machine_.threads),
                                             ceil_div(4 * machine_.threads, items));
      plan.filters_in_item = std::min(plan.filters_in_item,
                                      round_up(ceil_div(plan.filters_in_item, cuts), kWinogradFilters / 2));
    }
  }

  // Of one channel's numbers, between a tensor and the planes.
  double moving(double numbers, bool is_input, int64_t channels) const {
    const Convolution& node = trial_.node;
    const int a = trial_.axis_of_runs();
    if ((is_input ? node.input_stride : node.output_stride) == 1 && channels >= lanes_)
      return numbers / lanes_ * kTurnedVector;
    const bool is_adjacent =
        (is_input ? node.axes[a].input_stride * node.axes[a].step : node.axes[a].output_stride) == 1;
    const int64_t length = is_input ? trial_.plane_shape[a] : trial_.block[a];
    const bool has_vectors = is_adjacent && (!is_half(node.type) || trial_.block[a] >= lanes_);
    return numbers / length * kCopiedRun + numbers * (has_vectors   ? kCopiedVector / lanes_
                                                      : is_adjacent ? kGatheredNumber / 2
                                                                    : kGatheredNumber);
  }

  // Threads that have nothing to do count too.
  double price() const {
    const ConvolutionPlan& plan = trial_;
    const Convolution& node = plan.node;
    const double channels = node.input_channels, filters = node.output_channels,
                 terms = channels * node.taps();
    const double passes = ceil_div(node.output_channels, plan.filters_in_item),
                 chunks = ceil_div(node.input_channels, plan.channels_at_once);
    const double outputs = plan.outputs(),
                 vectors = ceil_div(plan.is_unfolded() ? plan.outputs() : plan.columns, lanes_);
    const bool reads_vectors = plan.is_winograd() && (node.channel_stride == 1 || plan.has_flipped_squares());
    const double weight = plan.has_adjacent_weights || reads_vectors ? kReadWeight : kGatheredNumber;
    double cycles = passes * channels *
                        moving(plan.planes * plan.plane, true, plan.groups_in_item * plan.channels_at_once) +
                    filters * moving(outputs, false, plan.groups_in_item * plan.filters_in_item) *
                        (node.is_for_weights ? chunks : 1);
    if (node.is_for_weights) {
      cycles += terms * (vectors * std::max(filters * kDotTerm, 1.5 * kLeastTerm) + filters * kDotEnd);
    } else if (plan.is_short_depthwise()) {
      cycles += vectors * terms * kFilterTerm;
    } else if (plan.is_winograd()) {
      const double rows = ceil_div(plan.block[0] / 2, lanes_) * (plan.tiles() / (plan.block[0] / 2)),
                   points = kWinogradPoints * ceil_div(plan.tiles(), lanes_);
      cycles += rows * (passes * channels * kInputTransform + filters * kResultTransform) +
                filters * (channels * (kWeightTransform / lanes_ + 9 * weight + points * kFilterTerm) +
                           chunks * points * kAddedVector);
    } else if (plan.is_unfolded()) {
      const int64_t run = plan.block[plan.axis_of_runs()];
      const double moved = outputs / run * ceil_div(run, lanes_) + 1, rows = terms / (1 + plan.is_in_pairs());
      const double term = plan.is_in_pairs() ? kPairedTerm : kFilterTerm;
      cycles += (passes * terms + filters) * moved * kUnfoldedVector +
                filters * (vectors * (rows * term + chunks * kAddedVector) + rows * weight);
    } else {
      const bool keeps_weights = chunks * passes * node.groups == 1;
      cycles +=
          vectors * (terms * std::max(filters * kFilterTerm, kLeastTerm) + filters * chunks * kAddedVector) +
          filters * terms * weight / (keeps_weights ? plan.block_count() : 1);
    }
    cycles =
        plan.block_count() *
        (cycles * node.groups + items_for_each_block(plan) * (kConvolutionItem + plan.planes * kMappedPlane));
    if (node.is_for_weights) cycles += node.groups * filters * terms * plan.parts * kGatheredNumber;
    const int64_t items = items_of(plan);
    return cycles * round_up(items, machine_.workers_for(cycles)) / items;
  }

  const Machine& machine_;
  const int64_t lanes_, real_bytes_;
  ConvolutionPlan trial_;
  double least_ = INFINITY;
  Extents best_block_ = {};
  ConvolutionPlan::Method best_method_ = Direct;
};

}  // namespace

double least_cycles_of(const Convolution& node, const Machine& machine) {
  const double lanes = machine.geometry().lanes(node.type);
  // A plane takes in the axes up to some one, and has gaps for the taps along all but that.
  double vectors = INFINITY, pitch = 1, columns = 1, rest = node.positions(), inputs = 1;
  for (const Convolution::Axis& axis : node.axes) {
    columns += (axis.outputs - 1) * pitch;
    pitch *= axis.outputs + (axis.outputs > 1) * (axis.taps - 1) * axis.dilation / axis.step;
    rest /= axis.outputs;
    inputs *= std::min(axis.inputs, axis.outputs * axis.taps);
    vectors = std::min(vectors, std::ceil(columns / lanes) * rest);
  }
  if (suits_unfolding(node)) vectors = std::ceil(node.positions() / lanes);
  const double term = suits_unfolding(node) && may_pair(node, machine) ? kPairedTerm / 2
                      : suits_winograd(node, lanes) ? kFilterTerm * kWinogradPoints / (9 * 4)
                                                    : kFilterTerm;
  const double products = vectors * node.taps() * node.output_channels * term;
  const double moved = inputs * node.input_channels + node.positions() * node.output_channels;
  return node.groups * (node.input_channels * products + moved / lanes * kCopiedVector);
}

bool weights_suit_winograd(const Convolution& node, const char* weights) {
  if (node.axes[0].taps != 3 || node.axes[1].taps != 3) return false;
  bool are_whole = true;
  for (int tap = 0; tap < 9; ++tap) {
    const char* const from =
        weights +
        (tap % 3 * node.axes[0].tap_stride + tap / 3 * node.axes[1].tap_stride) * bytes_of(node.type);
    // The sums of 16-bit numbers have digits to spare, so only their zeros count.
    const double value = is_half(node.type) ? (*reinterpret_cast<const uint16_t*>(from) & 0x7fff ? 0.5 : 0)
                         : node.type == Element::F32 ? *reinterpret_cast<const float*>(from)
                                                     : *reinterpret_cast<const double*>(from);
    if (value == 0) return false;
    are_whole &= value == std::trunc(value);
  }
  return !are_whole;
}

ConvolutionTask::ConvolutionTask(const Convolution& node, const Machine& machine, bool may_be_winograd)
    : pool_(machine.pool) {
  BlockSearch search(node, machine);
  plan_ = search.find(may_be_winograd);
  cycles = search.cycles();
  loops_ = convolution_loops(plan_, machine.isa);
  items_ = items_of(plan_);
  scratch_bytes_ = loops_.scratch_bytes(plan_);
  partials_bytes_ = plan_.parts == 1
                        ? 0
                        : plan_.parts * node.groups * node.output_channels * node.input_channels *
                              node.taps() * bytes_of(accumulator_of(node.type));
  const int64_t wanted = std::min<int64_t>(machine.workers_for(cycles), items_);
  workers_ = std::clamp<int64_t>((machine.most_scratch - partials_bytes_) / scratch_bytes_, 1, wanted);
  cycles *= double(wanted) / workers_;
  memory.scratch = workers_ * scratch_bytes_ + partials_bytes_;
}

ConvolutionItem ConvolutionTask::item_at(int64_t number) const {
  const Convolution& node = plan_.node;
  const auto take = [&](int64_t size, int64_t piece) {
    const int64_t count = ceil_div(size, piece),
                  first = std::exchange(number, number / count) % count * piece;
    return Range{first, std::min(first + piece, size)};
  };
  const Range channels =
      take(node.input_channels, node.is_for_weights ? plan_.channels_at_once : node.input_channels);
  const Range filters = take(node.output_channels, plan_.filters_in_item),
              groups = take(node.groups, plan_.groups_in_item);
  const int64_t blocks = plan_.block_count(), parts = node.is_for_weights ? plan_.parts : blocks;
  return {{start_of(number, blocks, parts), start_of(number + 1, blocks, parts)},
          groups,
          filters,
          channels,
          number};
}

void ConvolutionTask::run(const Buffer* tensors, const Buffer&, const Context& context) const {
  constexpr double kCyclesOfGrain = 1e6;
  const Scratch partials(Scratch::PartialSums, partials_bytes_);
  const ConvolutionJob job = {tensors, nullptr, partials.data(), context.watch, &context.findings->overflow,
                              {}};
  const int64_t grains = workers_ * std::clamp<int64_t>(cycles / workers_ / kCyclesOfGrain, 1, 32);
  share(pool_, items_, workers_, grains, [&](int64_t, int64_t begin, int64_t end) {
    const Scratch scratch(Scratch::Packing, scratch_bytes_);
    const auto next = [&](ConvolutionItem& item) { return begin < end && (item = item_at(begin++), true); };
    ConvolutionJob own = job;
    own.scratch = scratch.data();
    own.next = std::ref(next);
    loops_.run(plan_, own);
  });
  if (plan_.parts > 1) loops_.merge(plan_, job);
}

StepReport ConvolutionTask::report() const {
  return {plan_.node.is_for_weights    ? "convolution, for weights"
          : plan_.is_winograd()        ? "convolution, Winograd"
          : plan_.is_unfolded()        ? "convolution, unfolded"
          : plan_.is_short_depthwise() ? "convolution, depthwise"
                                       : "convolution",
          0, memory.scratch};
}

}  // namespace fasteinsum::cpu
