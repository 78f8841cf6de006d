#include "cpu/stream_plan.h"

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
constexpr double kMostOverlap = 1.2;  // of the work, once a row's last vectors have moved back

Side larger_operand(const Step& step) {
  return !step.unary && footprint(step.dims, kRight) > footprint(step.dims, kLeft) ? kRight : kLeft;
}

// A vector's lanes run through `whole` short dimensions, of `period` elements together, and on into the next.
struct LaneGroup {
  int whole = 0;
  int64_t period = 1;
};

LaneGroup lane_group(const Dims& kept, int64_t lanes) {
  LaneGroup group;
  while (group.period * kept[group.whole].size < lanes) group.period *= kept[group.whole++].size;
  return group;
}

Access access_of(const Step& step, const Geometry& geometry, const Dims& kept, Side side) {
  if (side == kRight && step.unary) return Access::Absent;
  const int64_t lanes = geometry.lanes(step.element[kLeft]);
  const auto [whole, period] = lane_group(kept, lanes);
  const DimSpan group(kept.begin(), whole + 1);
  if (footprint(group, side) == 1) return Access::Broadcast;
  if (leading_run(group, side) == volume(group)) return Access::Contiguous;
  const int64_t steps = lanes % period == 0 ? lanes / period - 1 : ceil_div(lanes - 1, period);
  const int64_t reach = span_of(group.first(whole), side) + steps * kept[whole].stride[side];
  const bool fits = side != kResult && reach <= lanes && span_of(step.dims, side) > 4 * lanes;
  return fits && geometry.has_window(step.element[kLeft]) ? Access::Window : Access::Scattered;
}

Reach reach_of(const Step& step, const std::array<Access, 3>& access, const Dims& kept, int64_t lanes) {
  const int64_t length = kept[0].size, stretch = kEntriesAtOnce * lanes;
  const auto is_simple = [](Access how) { return how != Access::Window && how != Access::Scattered; };
  if (length < lanes || !std::ranges::all_of(access, is_simple) ||
      std::min(access[kLeft], access[kRight]) != Access::Contiguous)
    return Reach::Vector;
  const bool is_plain = step.element[kResult] == step.element[kLeft] && step.repeats.once();
  if (kept.size() == step.dims.size() && is_plain) return Reach::Row;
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
      if (large_[side] && loop.stride[side] != 0) least = std::min(least, loop.stride[side] * loop.extent);
      if (reused_[side] && loop.stride[side] == 0) least = std::min(least, kReuseDistance * loop.extent);
    }
    return least;
  }

 private:
  static constexpr int64_t kReuseDistance = 8;
  std::array<bool, 3> large_, reused_;
};

// Cuts the kept dimensions into blocks of about `target` entries, and lists one block's entries.
void plan_blocks(StreamPlan& plan, const Dims& kept, const Locality& locality, int64_t lanes,
                 int64_t target) {
  const LaneGroup group = lanes > 1 ? lane_group(kept, lanes) : LaneGroup{};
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
  entries.reserve(round_up(entry_count(), kEntriesAtOnce));
  const int64_t positions = group.period * across.extent;
  const bool by_rows = plan.reach == Reach::Row;
  if (by_rows) plan.run = positions;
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
  }
  for (size_t i = 1; i < loops.size(); ++i) {
    const size_t stride = entries.size();
    for (size_t copy = 0; copy < stride * (loops[i].extent - 1); ++copy) {
      entries.push_back(entries[copy]);
      for (Side side : kSides) entries.back().offset[side] += loops[i].stride[side];
    }
  }
  const bool few = plan.form != Form::Lanes && volume(kept) <= 2;
  if (!few && !by_rows)
    entries.resize(round_up(entries.size(), kEntriesAtOnce), StreamPlan::Entry(entries.back()));

  std::erase_if(loops, [](const Loop& loop) { return loop.count == 1; });
  std::ranges::sort(loops, nearer);
}

void plan_lane_offsets(StreamPlan& plan, const Step& step, const Dims& kept, int64_t lanes) {
  const auto [whole, period] = lane_group(kept, lanes);
  const int64_t words = bytes_of(step.element[kLeft]) / 4;
  for (Side side : kSides) {
    const Access access = plan.access[side];
    if (access != Access::Window && access != Access::Scattered) continue;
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

}  // namespace

std::optional<StreamChoice> price_stream(const Step& step, const Machine& machine, Form form, Side lead) {
  const Element type = step.element[kLeft];
  const int64_t lanes = machine.geometry().lanes(type), outputs = footprint(step.dims, kResult);
  const double terms = volume(step.dims) / outputs,
               padded = outputs <= 2 ? outputs : round_up(outputs, kEntriesAtOnce);
  const double pieces = std::ceil(terms / kTermsPerRegister);

  if (form == Form::Scalar) {
    const double term = cost::kScalarTerm * (is_complex(type) || is_half(type) ? 2 : 1);
    return StreamChoice{form, lead,
                        padded * (terms * term + pieces * cost::kScalarOutput) + pieces * cost::kPiece};
  }
  if (form == Form::Dot) {
    const Dims sums = ordered_sums(step, form);
    if (sums.empty() || !is_unit_run(step, sums[0]) || sums[0].size < lanes) return std::nullopt;
    const double runs = terms / sums[0].size, tail = sums[0].size % lanes != 0;
    const double vectors =
        (sums[0].size / lanes + 1.5 * tail) * cost::vector_term(machine.geometry(), type, 2 * cost::kLoad);
    return StreamChoice{form, lead, padded * (runs * (vectors + cost::kDotRun) + cost::kDotOutput)};
  }

  // Lanes run along a kept dimension, even where a vector holds one element (portable complex128).
  if (outputs < lanes || outputs == 1) return std::nullopt;
  const Dims kept = ordered_kept(step, lead);
  std::array<Access, 3> access;
  for (Side side : kSides) access[side] = access_of(step, machine.geometry(), kept, side);
  const auto cycles_to = [&](Side side) {
    switch (access[side]) {
      case Access::Absent: return 0.0;
      case Access::Window: return cost::kWindow;
      case Access::Scattered: return lanes * (side == kResult ? cost::kScatter : cost::kGather);
      default: return cost::kLoad;
    }
  };
  const auto [whole, period] = lane_group(kept, lanes);
  const int64_t positions = period * kept[whole].size;
  const double vectors = round_up(outputs / positions * ceil_div(positions, lanes), kEntriesAtOnce);
  const double term = cost::vector_term(machine.geometry(), type, cycles_to(kLeft) + cycles_to(kRight));
  const double share = reach_of(step, access, kept, lanes) == Reach::Vector ? 1 : cost::kAbreastShare;
  const double vector = share * (terms * term + pieces * cost::kLaneOutput) + cycles_to(kResult);
  return StreamChoice{form, lead, vectors * vector + pieces * cost::kPiece};
}

StreamPlan plan_stream(Step& step, const Machine& machine, const StreamChoice& choice, bool& swapped) {
  StreamPlan plan = {};
  plan.form = choice.form;
  const int64_t lanes = machine.geometry().lanes(step.element[kLeft]);
  const int64_t bytes = bytes_of(step.element[kLeft]);
  Dims kept = ordered_kept(step, choice.form == Form::Lanes ? choice.lead : kResult);
  if (choice.form == Form::Lanes) {
    for (Side side : kSides) plan.access[side] = access_of(step, machine.geometry(), kept, side);
    if ((swapped = plan.access[kLeft] > plan.access[kRight])) {
      step.swap_operands();
      std::swap(plan.access[kLeft], plan.access[kRight]);
      for (Dim& dim : kept) std::swap(dim.stride[kLeft], dim.stride[kRight]);
    }
    plan.reach = reach_of(step, plan.access, kept, lanes);
  }
  const Dims sums = ordered_sums(step, choice.form);
  const Locality locality(step, machine);
  const Side larger = larger_operand(step);
  for (Side side : {kLeft, kRight})
    plan.prefetched[side] = !sums.empty() && step.exceeds(side, machine.caches.l3 / 2);

  if (choice.form == Form::Dot) {
    const int64_t longest = 2 * kTermsPerRegister * lanes * (volume(kept) <= 2 ? 2 : 1);
    if (sums[0].size > longest) {
      const int64_t extent = even_piece(sums[0].size, longest, 2 * lanes);
      plan.pieces.push_back({sums[0].size, extent, ceil_div(sums[0].size, extent), sums[0].stride});
    } else {
      plan.run = sums[0].size;
    }
    plan_pieces(plan, sums, 1, std::max<int64_t>(1, longest / sums[0].size));
  } else {
    const int64_t pitch = sums.empty() ? 0 : sums[0].stride[larger] * bytes;
    const bool far = plan.prefetched[larger]
                         ? pitch > 2 * kLineBytes
                         : pitch >= 16 * kLineBytes && step.exceeds(larger, machine.caches.l2);
    const bool few = volume(kept) <= 2;
    const int64_t terms = choice.form == Form::Lanes && far ? kFarStreams : kTermsPerRegister * (few ? 4 : 1);
    plan_pieces(plan, sums, 0, terms);
  }

  if (choice.form == Form::Lanes) {
    const bool prefetches = plan.prefetched[kLeft] || plan.prefetched[kRight];
    // Listing an entry costs more than running it, so a small step lists few.
    const int64_t wanted =
        prefetches ? kPrefetchedVectors / plan.terms.size() : volume(kept) / lanes / kLeastBlocks;
    const int64_t widening = plan.reach == Reach::Row ? std::min(kept[0].size / lanes, kMostRowVectors) : 1;
    plan_blocks(plan, kept, locality, lanes, std::clamp<int64_t>(wanted, 16, kLaneEntries * widening));
    plan_lane_offsets(plan, step, kept, lanes);
  } else {
    // Each output of a long sum may be a stream of its own, so a block takes only a few of them,
    // times those that share a stream.
    const bool own_streams = plan.piece_count > 1 && least_stride(kept, larger) * bytes > 4 * kLineBytes;
    const int64_t sharing = volume(kept) / footprint(kept, larger);
    plan_blocks(plan, kept, locality, 1,
                own_streams ? std::min(kElementEntries, kEntriesAtOnce * sharing) : kElementEntries);
  }
  return plan;
}

}  // namespace fasteinsum::cpu
