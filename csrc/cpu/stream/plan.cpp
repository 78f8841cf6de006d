#include "cpu/stream/plan.h"

#include <cmath>
#include <numeric>

#include "cpu/costs.h"

namespace fasteinsum::cpu {
namespace {

// Terms that one register sums before the cascade takes over; more would round worse than torch.sum.
constexpr int64_t kTermsPerRegister = 32;
// Rows far apart that the hardware prefetcher still follows (Zen 3).
constexpr int64_t kFarStreams = 8;
constexpr int64_t kPrefetchedVectors = 1024;  // in one piece: two of them stay in L2
constexpr int64_t kLaneEntries = 128, kMostRowVectors = 8, kElementEntries = 64, kLeastBlocks = 8;
constexpr int64_t kLeastCycles = 2, kCycleWidening = 2;
constexpr double kMostOverlap = 1.2;  // of the work, once a row's last vectors have moved back

Side larger_operand(const Step& step) {
  return !step.unary && footprint(step.dims, kRight) > footprint(step.dims, kLeft) ? kRight : kLeft;
}

// A vector's lanes run through `whole` short dimensions, of `period` elements together, and on into the next.
struct LaneGroup {
  int whole = 0;
  int64_t period = 1;
};

bool only_multiplies(const Step& step, const Dims& kept) {
  return kept.size() == step.dims.size() && step.element[kResult] == step.element[kLeft] &&
         step.repeats.once() && !step.scaled;
}

LaneGroup lane_group(const Step& step, const Dims& kept, int64_t lanes) {
  LaneGroup group;
  while (group.period * kept[group.whole].size < lanes) group.period *= kept[group.whole++].size;
  // Rows of a vector or two would each end in a wasted part, so they are joined where that needs no
  // gathering.
  const auto [whole, period] = group;
  const int64_t length = period * kept[whole].size;
  if (length > kLongestPeriod || length % lanes == 0 || whole + 1 == kept.size() ||
      kept[whole + 1].size < kLeastCycles * lanes || !only_multiplies(step, kept))
    return group;
  const DimSpan joined(kept.begin(), whole + 2);
  const auto is_cheap = [&](Side side) {
    const int64_t stride = joined.back().stride[side];
    return stride == 0 || leading_run(joined, side) == volume(joined) ||
           (stride == 1 && footprint(joined.first(whole + 1), side) == 1);
  };
  return std::ranges::all_of(kSides, is_cheap) ? LaneGroup{whole + 1, length} : group;
}

Access access_of(const Step& step, const Geometry& geometry, const Dims& kept, Side side) {
  if (side == kRight && step.unary) return Access::Absent;
  const int64_t lanes = geometry.lanes(step.element[kLeft]);
  const auto [whole, period] = lane_group(step, kept, lanes);
  const DimSpan group(kept.begin(), whole + 1);
  if (footprint(group, side) == 1) return Access::Broadcast;
  if (leading_run(group, side) == volume(group)) return Access::Contiguous;
  const int64_t steps = lanes % period == 0 ? lanes / period - 1 : ceil_div(lanes - 1, period);
  const int64_t reach = span_of(group.first(whole), side) + steps * kept[whole].stride[side];
  const bool fits = side != kResult && reach <= lanes && !has_negative_stride(step.dims, side) &&
                    span_of(step.dims, side) > 4 * lanes;
  return fits && geometry.has_window(step.element[kLeft]) ? Access::Window : Access::Scattered;
}

Reach reach_of(const Step& step, const std::array<Access, 3>& access, const Dims& kept, int64_t lanes) {
  const int64_t length = kept[0].size, stretch = kEntriesAtOnce * lanes;
  const auto [whole, period] = lane_group(step, kept, lanes);
  if (whole > 0 || std::ranges::any_of(access, has_pattern) ||
      std::min(access[kLeft], access[kRight]) != Access::Contiguous) {
    const bool cycles = only_multiplies(step, kept) && access[kResult] == Access::Contiguous &&
                        std::ranges::any_of(access, has_pattern) &&
                        kept[whole].size >= kLeastCycles * lanes / std::gcd(lanes, period);
    return cycles ? Reach::Cycles : Reach::Vector;
  }
  if (only_multiplies(step, kept)) return Reach::Row;
  const bool fills = length >= stretch && round_up(length, stretch) <= kMostOverlap * round_up(length, lanes);
  return fills ? Reach::Abreast : Reach::Vector;
}

Dims ordered_kept(const Step& step, Side lead) {
  Dims kept = select(step.dims, &Dim::is_kept);
  sort_by(kept, kResult);
  if (lead != kResult) sort_by(kept, lead);
  return kept;
}

bool is_unit_run(const Step& step, const Dim& dim) {
  return dim.stride[kLeft] == 1 && (step.unary || dim.stride[kRight] == 1);
}

Dims ordered_sums(const Step& step, Form form) {
  Dims sums = select(step.dims, &Dim::is_summed);
  const Side larger = larger_operand(step);
  if (form == Form::Scalar) {
    interleave(sums, larger, Side(1 - larger), kLineBytes / bytes_of(step.element[kLeft]));
  } else {
    sort_by(sums, larger);
  }
  return sums;
}

// Ranks the ways to widen a block, best lowest: reuse of a large operand, then whichever
// large tensor has the shortest contiguous stretch so far.
class Locality {
 public:
  Locality(const Step& step, const Machine& machine) {
    Offsets bytes;
    for (Side side : kSides) bytes[side] = step.bytes(side);
    const int64_t most = std::ranges::max(bytes);
    for (Side side : kSides) {
      large_[side] = bytes[side] == most || (bytes[side] > machine.caches.l1 && 16 * bytes[side] >= most);
      reused_[side] = large_[side] && 2 * bytes[side] > bytes[kResult];
    }
  }

  int64_t distance(const Loop& loop) const {
    int64_t least = INT64_MAX / 2;
    for (Side side : kSides) {
      if (large_[side] && loop.stride[side] != 0)
        least = std::min(least, std::abs(loop.stride[side]) * loop.extent);
      if (reused_[side] && loop.stride[side] == 0) least = std::min(least, kReuseDistance * loop.extent);
    }
    return least;
  }

 private:
  static constexpr int64_t kReuseDistance = 8;
  std::array<bool, 3> large_, reused_;
};

// Cuts the kept dimensions into blocks of about `target` entries, and lists one block's entries.
void plan_blocks(StreamPlan& plan, const Step& step, const Dims& kept, const Locality& locality,
                 int64_t lanes, int64_t target) {
  const bool scaled = step.scaled;
  const LaneGroup group = lanes > 1 ? lane_group(step, kept, lanes) : LaneGroup{};
  std::vector<Loop>& loops = plan.blocks;
  loops.reserve(kept.size() + 1);
  for (int i = group.whole; i < kept.size(); ++i) loops.push_back({kept[i].size, 1, 1, kept[i].stride});
  if (loops.empty()) loops.push_back({1, 1, 1, {}});
  Loop& across = loops[0];
  // A multiple of this extent is a whole number of vectors.
  const int64_t stretch = plan.reach == Reach::Abreast ? kEntriesAtOnce * lanes : lanes;
  const int64_t exact = stretch / std::gcd(stretch, group.period);
  across.extent = std::min(across.size, exact);

  const auto entry_count = [&] {
    int64_t count = round_up(group.period * across.extent, stretch) / lanes;
    for (size_t i = 1; i < loops.size(); ++i) count *= loops[i].extent;
    return count;
  };
  const auto nearer = [&](const Loop& a, const Loop& b) {
    return std::pair(a.extent == a.size, locality.distance(a)) <
           std::pair(b.extent == b.size, locality.distance(b));
  };
  if (volume(kept) <= target) {
    for (Loop& loop : loops) loop.extent = loop.size;
  }
  while (entry_count() < target) {
    Loop& loop = *std::ranges::min_element(loops, nearer);
    if (loop.extent == loop.size) break;
    loop.extent = std::min(loop.size, 2 * loop.extent);
  }
  plan.block_count = 1;
  for (Loop& loop : loops) {
    loop.extent = even_piece(loop.size, loop.extent, &loop == &across ? exact : 1);
    plan.block_count *= loop.count = ceil_div(loop.size, loop.extent);
  }

  std::vector<StreamPlan::Entry>& entries = plan.entries;
  entries.reserve(round_up(std::min<int64_t>(entry_count(), kMaxEntries), kEntriesAtOnce));
  const bool by_rows = plan.reach == Reach::Row, by_cycles = plan.reach == Reach::Cycles;
  const int64_t positions = group.period * (by_cycles ? exact : across.extent);
  if (by_cycles) {
    plan.cycles.whole = across.extent / exact;
    for (Side side : kSides) {
      plan.cycles.step[side] = exact * across.stride[side];
      plan.cycles.back[side] = (round_up(across.extent, exact) - across.extent) * across.stride[side];
    }
    const int64_t window =
        span_of(DimSpan(kept.begin(), group.whole), kLeft) + (exact - 1) * across.stride[kLeft];
    if (window <= lanes && across.stride[kRight] == 0) plan.cycles.spread = positions / lanes;
  }
  if (by_rows) plan.run = positions;
  plan.period = group.period, plan.entries_overlap = positions % stretch != 0;
  for (int64_t position = 0, end = round_up(positions, stretch); position < (by_rows ? 1 : end);
       position += lanes) {
    const int64_t start = position < end - stretch ? position : position - (end - positions);
    const int64_t index = group.period == 1 ? start : start / group.period,
                  phase = start - index * group.period;
    StreamPlan::Entry entry = {{}, phase * lanes};
    for (Side side : kSides) {
      entry.offset[side] =
          index * across.stride[side] + (plan.access[side] == Access::Contiguous ? phase : 0);
    }
    entries.push_back(entry);
    if (scaled)
      plan.lanes.push_back({start, position < end - stretch ? start : std::max(start, end - stretch)});
  }
  for (size_t i = 1; i < loops.size(); ++i) {
    const size_t stride = loops[i].entry_stride = entries.size();
    for (size_t copy = 0; copy < stride * (loops[i].extent - 1); ++copy) {
      entries.push_back(entries[copy]);
      if (scaled) plan.lanes.push_back(StreamPlan::Lanes(plan.lanes[copy]));
      for (Side side : kSides) entries.back().offset[side] += loops[i].stride[side];
    }
  }
  const bool few = plan.form != Form::Lanes && volume(kept) <= 2;
  if (!few && !by_rows && !by_cycles)
    entries.resize(round_up(entries.size(), kEntriesAtOnce), StreamPlan::Entry(entries.back()));

  std::erase_if(loops, [](const Loop& loop) { return loop.count == 1; });
  std::ranges::sort(loops, nearer);
}

void plan_lane_offsets(StreamPlan& plan, const Step& step, const Dims& kept, int64_t lanes) {
  const auto [whole, period] = lane_group(step, kept, lanes);
  const int64_t words = bytes_of(step.element[kLeft]) / 4;
  for (Side side : kSides) {
    const Access access = plan.access[side];
    if (!has_pattern(access)) continue;
    int64_t along[64] = {0};  // the offsets of the first period + lanes positions
    for (int64_t d = 0, filled = 1; d <= whole; ++d) {
      const int64_t end = d < whole ? filled * kept[d].size : period + lanes;
      for (int64_t i = filled; i < end; ++i) along[i] = along[i - filled] + kept[d].stride[side];
      filled = end;
    }
    std::vector<int64_t>& offsets = plan.lane_offsets[side];
    offsets.reserve(period * lanes);
    for (int64_t phase = 0; phase < period; ++phase)
      offsets.insert(offsets.end(), along + phase, along + phase + lanes);
    if (access != Access::Window) continue;
    plan.window_words[side].reserve(offsets.size() * words);
    for (int64_t offset : offsets) {
      for (int64_t word = 0; word < words; ++word) plan.window_words[side].push_back(offset * words + word);
    }
    int64_t entry_reach = 0, term_reach = 0;
    for (const auto& entry : plan.entries) entry_reach = std::max(entry_reach, entry.offset[side]);
    for (const auto& term : plan.terms) term_reach = std::max(term_reach, term[side]);
    entry_reach += plan.cycles.whole * plan.cycles.step[side] -
                   (plan.cycles.back[kResult] ? plan.cycles.back : plan.cycles.step)[side];
    plan.last_window[side] = span_of(step.dims, side) - entry_reach - term_reach - lanes;
  }
}

// Cuts the summed dimensions into pieces of about `target` terms, and lists one piece's terms.
void plan_pieces(StreamPlan& plan, const Dims& sums, int first, int64_t target) {
  plan.terms.reserve(std::min(target, volume(sums)));
  plan.terms.push_back({0, 0});
  plan.terms_per_index = plan.piece_count = 1;
  for (int i = first; i < sums.size(); ++i) {
    const Dim& dim = sums[i];
    const int64_t listed = plan.terms.size();
    const int64_t extent =
        plan.pieces.empty() ? even_piece(dim.size, std::max<int64_t>(1, target / listed)) : 1;
    for (int64_t copy = 0; copy < listed * (extent - 1); ++copy) {
      plan.terms.push_back(
          {plan.terms[copy][kLeft] + dim.stride[kLeft], plan.terms[copy][kRight] + dim.stride[kRight]});
    }
    if (extent == dim.size) continue;
    if (plan.pieces.empty()) plan.terms_per_index = listed;
    plan.pieces.push_back({dim.size, extent, ceil_div(dim.size, extent), dim.stride});
  }
  for (const Loop& loop : plan.pieces) plan.piece_count *= loop.count;
}

// What the three forms' prices start from.
struct Work {
  explicit Work(const Step& step)
      : outputs(footprint(step.dims, kResult)),
        padded_outputs(outputs <= 2 ? outputs : round_up(outputs, kEntriesAtOnce)),
        terms(volume(step.dims) / outputs),
        pieces(std::ceil(terms / kTermsPerRegister)) {}
  int64_t outputs;
  double padded_outputs, terms, pieces;
};

double price_scalar(const Step& step, const Machine&, Variant) {
  const Element type = step.element[kLeft];
  const auto [outputs, padded, terms, pieces] = Work(step);
  const double term = cost::kScalarTerm * (is_complex(type) || is_half(type) ? 2 : 1);
  return padded * (terms * term + pieces * cost::kScalarOutput) + pieces * cost::kPiece;
}

bool dot_applies(const Step& step, const Census& census, const Machine& machine, Variant) {
  if (census.summed == 0) return false;
  const Dim first = ordered_sums(step, Form::Dot)[0];
  return is_unit_run(step, first) && first.size >= machine.geometry().lanes(step.element[kLeft]);
}

double price_dot(const Step& step, const Machine& machine, Variant) {
  const Element type = step.element[kLeft];
  const int64_t lanes = machine.geometry().lanes(type), run = ordered_sums(step, Form::Dot)[0].size;
  const auto [outputs, padded, terms, pieces] = Work(step);
  const double vectors =
      (run / lanes + 1.5 * (run % lanes != 0)) * cost::vector_term(machine.geometry(), type, 2 * cost::kLoad);
  return padded * (terms / run * (vectors + cost::kDotRun) + cost::kDotOutput);
}

// Lanes run along a kept dimension, even where a vector holds one element (portable complex128).
bool lanes_applies(const Step& step, const Census& census, const Machine& machine, Variant variant) {
  const bool has_own_order =
      variant.lead == kResult || (census.kept > 1 && !(step.unary && variant.lead == kRight));
  return has_own_order && census.kept > 0 && census.outputs >= machine.geometry().lanes(step.element[kLeft]);
}

double price_lanes(const Step& step, const Machine& machine, Variant variant) {
  const Element type = step.element[kLeft];
  const int64_t lanes = machine.geometry().lanes(type);
  const auto [outputs, padded, terms, pieces] = Work(step);
  const Dims kept = ordered_kept(step, variant.lead);
  std::array<Access, 3> access;
  for (Side side : kSides) access[side] = access_of(step, machine.geometry(), kept, side);
  const auto [whole, period] = lane_group(step, kept, lanes);
  const Reach reach = reach_of(step, access, kept, lanes);
  const auto cycles_to = [&](Side side) {
    if (reach == Reach::Cycles && !kept[whole].in(side)) return 0.0;  // it stays in a register
    switch (access[side]) {
      case Access::Absent: return 0.0;
      case Access::Window: return cost::kWindow;
      case Access::Scattered: return lanes * (side == kResult ? cost::kScatter : cost::kGather);
      default: return cost::kLoad;
    }
  };
  const int64_t positions = period * kept[whole].size;
  const double vectors = round_up(outputs / positions * ceil_div(positions, lanes), kEntriesAtOnce);
  const double term = cost::vector_term(machine.geometry(), type, cycles_to(kLeft) + cycles_to(kRight));
  const double share = reach == Reach::Vector ? 1 : cost::kAbreastShare;
  const double vector = share * (terms * term + pieces * cost::kLaneOutput) + cycles_to(kResult);
  return vectors * vector + pieces * cost::kPiece;
}

void plan_dot_terms(StreamPlan& plan, const Dims& sums, int64_t lanes, bool few_outputs) {
  const int64_t longest = 2 * kTermsPerRegister * lanes * (few_outputs ? 2 : 1);
  if (sums[0].size > longest) {
    const int64_t extent = even_piece(sums[0].size, longest, 2 * lanes);
    plan.pieces.push_back({sums[0].size, extent, ceil_div(sums[0].size, extent), sums[0].stride});
  } else {
    plan.run = sums[0].size;
  }
  plan_pieces(plan, sums, 1, std::max<int64_t>(1, longest / sums[0].size));
}

bool terms_lie_far_apart(const StreamPlan& plan, const Step& step, const Machine& machine, const Dims& sums) {
  const Side larger = larger_operand(step);
  const int64_t pitch = sums.empty() ? 0 : sums[0].distance(larger) * bytes_of(step.element[kLeft]);
  return plan.prefetched[larger] ? pitch > 2 * kLineBytes
                                 : pitch >= 16 * kLineBytes && step.exceeds(larger, machine.caches.l2);
}

// Listing an entry costs more than running it, so a small step lists few.
int64_t vectors_in_a_block(const StreamPlan& plan, const Dims& kept, int64_t lanes) {
  const bool prefetches = plan.prefetched[kLeft] || plan.prefetched[kRight];
  const int64_t wanted =
      prefetches ? kPrefetchedVectors / plan.terms.size() : volume(kept) / lanes / kLeastBlocks;
  const int64_t widening = plan.reach == Reach::Row      ? std::min(kept[0].size / lanes, kMostRowVectors)
                           : plan.reach == Reach::Cycles ? kCycleWidening
                                                         : 1;
  return std::clamp<int64_t>(wanted, 16, kLaneEntries * widening);
}

// Each output of a long sum may be a stream of its own, so a block takes only a few of them, times those
// that share a stream.
int64_t elements_in_a_block(const StreamPlan& plan, const Step& step, const Dims& kept) {
  const Side larger = larger_operand(step);
  const bool own_streams =
      plan.piece_count > 1 && least_stride(kept, larger) > 4 * kLineBytes / bytes_of(step.element[kLeft]);
  const int64_t sharing = volume(kept) / footprint(kept, larger);
  return own_streams ? std::min(kElementEntries, kEntriesAtOnce * sharing) : kElementEntries;
}

template <Form Kind>
std::unique_ptr<Kernel> plan_stream(Step& step, const Machine& machine, Variant variant) {
  auto kernel = std::make_unique<PlannedKernel<StreamPlan>>();
  StreamPlan& plan = kernel->plan;
  plan.form = Kind;
  const int64_t lanes = machine.geometry().lanes(step.element[kLeft]);
  Dims kept = ordered_kept(step, variant.lead);
  if (Kind == Form::Lanes) {
    for (Side side : kSides) plan.access[side] = access_of(step, machine.geometry(), kept, side);
    // Putting the lesser access on the left halves the loops that have to be compiled.
    const Dim across = kept[lane_group(step, kept, lanes).whole];
    const auto rank = [&](Side side) { return std::pair(plan.access[side], !across.in(side)); };
    if ((kernel->swapped = rank(kLeft) > rank(kRight))) {
      step.swap_operands();
      std::swap(plan.access[kLeft], plan.access[kRight]);
      for (Dim& dim : kept) std::swap(dim.stride[kLeft], dim.stride[kRight]);
    }
    plan.reach = reach_of(step, plan.access, kept, lanes);
  }
  const Dims sums = ordered_sums(step, Kind);
  for (Side side : {kLeft, kRight})
    plan.prefetched[side] = !sums.empty() && step.exceeds(side, machine.caches.l3 / 2);
  // Their strided passes hide a stream from the hardware.
  if (plan.reach == Reach::Cycles) {
    plan.prefetched[kLeft] = step.exceeds(kLeft, machine.caches.l2);
    plan.prefetch_result = step.exceeds(kResult, machine.caches.l3 / 2);
  }

  const bool few_outputs = volume(kept) <= 2;
  if (Kind == Form::Dot) {
    plan_dot_terms(plan, sums, lanes, few_outputs);
  } else {
    const bool far = Kind == Form::Lanes && terms_lie_far_apart(plan, step, machine, sums);
    plan_pieces(plan, sums, 0, far ? kFarStreams : kTermsPerRegister * (few_outputs ? 4 : 1));
  }
  if (Kind == Form::Lanes) {
    plan_blocks(plan, step, kept, Locality(step, machine), lanes, vectors_in_a_block(plan, kept, lanes));
    plan_lane_offsets(plan, step, kept, lanes);
  } else {
    plan_blocks(plan, step, kept, Locality(step, machine), 1, elements_in_a_block(plan, step, kept));
  }
  kernel->name = Kind == Form::Scalar ? "scalar" : Kind == Form::Dot ? "dot" : "lanes";
  kernel->loops = stream_loops(machine.isa), kernel->blocks = plan.block_count,
  kernel->pieces = plan.piece_count;
  return kernel;
}

}  // namespace

extern const Family kScalar = {[](const Step&, const Census&, const Machine&, Variant) { return true; },
                               price_scalar, plan_stream<Form::Scalar>};
extern const Family kDot = {dot_applies, price_dot, plan_stream<Form::Dot>};
extern const Family kLanes = {lanes_applies, price_lanes, plan_stream<Form::Lanes>};

}  // namespace fasteinsum::cpu
