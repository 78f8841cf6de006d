#include "cpu/kernels/stream/plan.h"

#include <bit>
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
constexpr int64_t kLaneCells = 128, kMostRowVectors = 8, kElementCells = 64, kLeastBlocks = 8;
constexpr int64_t kLeastLaps = 2, kWideningOfLaps = 2;
constexpr double kMostOverlap = 1.2;  // of the work, once a row's last vectors have moved back

Side larger_operand(const Step& step) {
  return !step.unary && footprint(step.dims, kRight) > footprint(step.dims, kLeft) ? kRight : kLeft;
}

// A vector's lanes run through some short dimensions, of `period` elements together, and on into the
// next.
struct LaneGroup {
  int short_dims = 0;
  int64_t period = 1;
};

bool only_multiplies(const Step& step, const Dims& kept) {
  return kept.size() == step.dims.size() && step.element[kResult] == step.element[kLeft] &&
         step.repeats.once() && !step.scaled;
}

LaneGroup lane_group(const Step& step, const Dims& kept, int64_t lanes) {
  LaneGroup group;
  while (group.period * kept[group.short_dims].size < lanes) group.period *= kept[group.short_dims++].size;
  // Rows of a vector or two would each end in a wasted part, so they are joined where that needs no
  // gathering.
  const int whole = group.short_dims;
  const int64_t length = group.period * kept[whole].size;
  if (length > kLongestPeriod || length % lanes == 0 || whole + 1 == kept.size() ||
      kept[whole + 1].size < kLeastLaps * lanes || !only_multiplies(step, kept))
    return group;
  const DimSpan joined(kept.begin(), whole + 2);
  const auto is_cheap = [&](Side side) {
    const int64_t stride = joined.back().stride[side];
    return stride == 0 || leading_run(joined, side) == volume(joined) ||
           (stride == 1 && footprint(joined.first(whole + 1), side) == 1);
  };
  return ranges::all_of(kSides, is_cheap) ? LaneGroup{whole + 1, length} : group;
}

// How many vectors a window needs, wherever in the period it starts: a power of two.
int64_t window_vectors(const Dims& kept, LaneGroup group, int64_t lanes, Side side) {
  const auto [whole, period] = group;
  const int64_t steps = lanes % period == 0 ? lanes / period - 1 : ceil_div(lanes - 1, period);
  const int64_t span = span_of(DimSpan(kept.begin(), whole), side) + steps * kept[whole].distance(side);
  return std::bit_ceil(uint64_t(ceil_div(span, lanes)));
}

Access access_of(const Step& step, const Geometry& geometry, const Dims& kept, Side side) {
  if (side == kRight && step.unary) return Access::Absent;
  const int64_t lanes = geometry.lanes(step.element[kLeft]);
  const LaneGroup group = lane_group(step, kept, lanes);
  const DimSpan along(kept.begin(), group.short_dims + 1);
  if (footprint(along, side) == 1) return Access::Broadcast;
  if (leading_run(along, side) == volume(along)) return Access::Contiguous;
  if (side == kResult || has_negative_stride(step.dims, side)) return Access::Scattered;
  const int64_t vectors = window_vectors(kept, group, lanes, side);
  const Access window = vectors == 1 ? Access::Window : Access::WideWindow;
  const bool fits = vectors <= kWidestWindow;
  return fits && has_access(geometry, step.element[kLeft], window) ? window : Access::Scattered;
}

Addressing addressing_of(const Step& step, const std::array<Access, 3>& access, const Dims& kept,
                         int64_t lanes) {
  const int64_t length = kept[0].size, together = kCellsAtOnce * lanes;
  const auto [whole, period] = lane_group(step, kept, lanes);
  if (whole > 0 || ranges::any_of(access, has_table) ||
      std::min(access[kLeft], access[kRight]) != Access::Contiguous) {
    const bool has_laps = only_multiplies(step, kept) && access[kResult] == Access::Contiguous &&
                          ranges::any_of(access, has_table) &&
                          kept[whole].size >= kLeastLaps * lanes / std::gcd(lanes, period);
    return has_laps ? Addressing::InLaps : Addressing::EachVector;
  }
  if (only_multiplies(step, kept)) return Addressing::WholeRow;
  const bool fills =
      length >= together && round_up(length, together) <= kMostOverlap * round_up(length, lanes);
  return fills ? Addressing::Adjacent : Addressing::EachVector;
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
    const int64_t most = ranges::max(bytes);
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

// Cuts the kept dimensions into blocks, and lists one block's cells.
//
// A position counts the elements along which the vectors run: first through a period of the short dimensions,
// and then along the loop `across`. A block starts as the least that fills whole vectors, and is doubled
// along whichever loop keeps it closest together in memory, until it has enough cells.
class BlockPlanner {
 public:
  BlockPlanner(StreamPlan& plan, const Step& step, const Machine& machine, const Dims& kept, int64_t lanes)
      : plan_(plan),
        step_(step),
        kept_(kept),
        locality_(step, machine),
        lanes_(lanes),
        group_(lanes > 1 ? lane_group(step, kept, lanes) : LaneGroup{}),
        together_(plan.addressing == Addressing::Adjacent ? kCellsAtOnce * lanes : lanes),
        even_extent_(together_ / std::gcd(together_, group_.period)) {}

  void plan(int64_t wanted_cells) {
    list_loops();
    widen_block(wanted_cells);
    count_blocks();
    plan_.cells.reserve(round_up(std::min<int64_t>(cell_count(), kMaxCells), kCellsAtOnce));
    if (plan_.addressing == Addressing::InLaps) plan_laps();
    list_cells_across();
    repeat_cells_along_other_loops();
    pad_cells();
    std::erase_if(plan_.blocks, [](const Loop& loop) { return loop.count == 1; });
    ranges::sort(plan_.blocks, {}, [&](const Loop& loop) { return remoteness(loop); });
  }

 private:
  // The loop that the vectors run along.
  Loop& across() const { return plan_.blocks[0]; }

  std::pair<bool, int64_t> remoteness(const Loop& loop) const {
    return {loop.extent == loop.size, locality_.distance(loop)};
  }

  int64_t cell_count() const {
    int64_t count = round_up(group_.period * across().extent, together_) / lanes_;
    for (size_t i = 1; i < plan_.blocks.size(); ++i) count *= plan_.blocks[i].extent;
    return count;
  }

  void list_loops() {
    plan_.blocks.reserve(kept_.size() + 1);
    for (int i = group_.short_dims; i < kept_.size(); ++i)
      plan_.blocks.push_back({kept_[i].size, 1, 1, kept_[i].stride});
    if (plan_.blocks.empty()) plan_.blocks.push_back({1, 1, 1, {}});
    across().extent = std::min(across().size, even_extent_);
  }

  void widen_block(int64_t wanted_cells) {
    if (volume(kept_) <= wanted_cells) {
      for (Loop& loop : plan_.blocks) loop.extent = loop.size;
    }
    while (cell_count() < wanted_cells) {
      Loop& nearest =
          *ranges::min_element(plan_.blocks, {}, [&](const Loop& loop) { return remoteness(loop); });
      if (nearest.extent == nearest.size) break;
      nearest.extent = std::min(nearest.size, 2 * nearest.extent);
    }
  }

  void count_blocks() {
    plan_.block_count = 1;
    for (Loop& loop : plan_.blocks) {
      loop.extent = even_piece(loop.size, loop.extent, &loop == &across() ? even_extent_ : 1);
      loop.count = ceil_div(loop.size, loop.extent);
      plan_.block_count *= loop.count;
    }
  }

  // After `even_extent_` indices, the vectors have run a lap.
  void plan_laps() {
    const Loop& loop = across();
    plan_.laps.count = loop.extent / even_extent_;
    for (Side side : kSides) {
      plan_.laps.step[side] = even_extent_ * loop.stride[side];
      plan_.laps.back[side] = (round_up(loop.extent, even_extent_) - loop.extent) * loop.stride[side];
    }
    const int64_t window =
        span_of(DimSpan(kept_.begin(), group_.short_dims), kLeft) + (even_extent_ - 1) * loop.stride[kLeft];
    if (window <= lanes_ && loop.stride[kRight] == 0)
      plan_.laps.cells_per_window = group_.period * even_extent_ / lanes_;
  }

  // A last group of vectors that would stick out moves back.
  void list_cells_across() {
    const int64_t positions =
        group_.period * (plan_.addressing == Addressing::InLaps ? even_extent_ : across().extent);
    const int64_t end = round_up(positions, together_), last_group = end - together_;
    const bool by_rows = plan_.addressing == Addressing::WholeRow;
    if (by_rows) plan_.run = positions;
    plan_.period = group_.period;
    plan_.cells_overlap = positions != end;
    for (int64_t position = 0; position < (by_rows ? 1 : end); position += lanes_) {
      const bool moves_back = position >= last_group;
      const int64_t start = moves_back ? position - (end - positions) : position;
      plan_.cells.push_back(cell_at(start));
      if (step_.scaled) plan_.lanes.push_back({start, moves_back ? std::max(start, last_group) : start});
    }
  }

  StreamPlan::Cell cell_at(int64_t position) const {
    const int64_t index = group_.period == 1 ? position : position / group_.period;
    const int64_t first_lane = position - index * group_.period;
    StreamPlan::Cell cell = {{}, first_lane * lanes_};
    for (Side side : kSides)
      cell.offset[side] =
          index * across().stride[side] + (plan_.access[side] == Access::Contiguous ? first_lane : 0);
    return cell;
  }

  void repeat_cells_along_other_loops() {
    for (Loop& loop : std::span(plan_.blocks).subspan(1)) {
      loop.cell_stride = plan_.cells.size();
      for (int64_t copy = 0; copy < loop.cell_stride * (loop.extent - 1); ++copy) {
        plan_.cells.push_back(plan_.cells[copy]);
        if (step_.scaled) plan_.lanes.push_back(StreamPlan::Lanes(plan_.lanes[copy]));
        for (Side side : kSides) plan_.cells.back().offset[side] += loop.stride[side];
      }
    }
  }

  // Most loops take kCellsAtOnce cells at a time.
  void pad_cells() {
    const bool few = plan_.form != Form::Lanes && volume(kept_) <= 2;
    if (few || plan_.addressing == Addressing::WholeRow || plan_.addressing == Addressing::InLaps) return;
    plan_.cells.resize(round_up(plan_.cells.size(), kCellsAtOnce), StreamPlan::Cell(plan_.cells.back()));
  }

  StreamPlan& plan_;
  const Step& step_;
  const Dims& kept_;
  const Locality locality_;
  const int64_t lanes_;
  const LaneGroup group_;
  const int64_t together_;     // this many positions share one address
  const int64_t even_extent_;  // of `across`: each multiple of it ends where such a group does
};

void plan_lane_offsets(StreamPlan& plan, const Step& step, const Dims& kept, int64_t lanes) {
  const auto [whole, period] = lane_group(step, kept, lanes);
  const int64_t words = bytes_of(step.element[kLeft]) / 4;
  for (Side side : kSides) {
    const Access access = plan.access[side];
    if (!has_table(access)) continue;
    int64_t along[64] = {0};  // the offsets of the first period + lanes positions
    for (int64_t d = 0, filled = 1; d <= whole; ++d) {
      const int64_t end = d < whole ? filled * kept[d].size : period + lanes;
      for (int64_t i = filled; i < end; ++i) along[i] = along[i - filled] + kept[d].stride[side];
      filled = end;
    }
    std::vector<int64_t>& offsets = plan.lane_offsets[side];
    offsets.reserve(period * lanes);
    for (int64_t first_lane = 0; first_lane < period; ++first_lane)
      offsets.insert(offsets.end(), along + first_lane, along + first_lane + lanes);
    if (!is_window(access)) continue;
    plan.window_vectors[side] = window_vectors(kept, {whole, period}, lanes, side);
    plan.window_words[side].reserve(offsets.size() * words);
    for (int64_t offset : offsets) {
      for (int64_t word = 0; word < words; ++word) plan.window_words[side].push_back(offset * words + word);
    }
    if (const int64_t bytes = span_of(step.dims, side) * bytes_of(step.element[side]);
        bytes <= kMostPaddedBytes) {
      plan.padded_bytes[side] = bytes;
      plan.last_window[side] = INT64_MAX;
      continue;
    }
    for (const auto& cell : plan.cells)
      plan.furthest_cell[side] = std::max(plan.furthest_cell[side], cell.offset[side]);
    int64_t furthest_term = 0;
    for (const auto& term : plan.terms) furthest_term = std::max(furthest_term, term[side]);
    const int64_t last_lap = plan.laps.count * plan.laps.step[side] -
                             (plan.laps.back[kResult] ? plan.laps.back : plan.laps.step)[side];
    plan.last_window[side] =
        span_of(step.dims, side) - last_lap - furthest_term - plan.window_vectors[side] * lanes;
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

// What a term and a finished sum cost beyond an ordinary one.
double log_term(const Step& step) { return step.semiring == Semiring::Log ? cost::kExponential : 0; }
double log_sum(const Step& step) { return step.semiring == Semiring::Log ? cost::kLogarithm : 0; }

// One vector term, given what its loads cost. A sum of complex numbers is one of their parts.
double price_term(const Step& step, const Machine& machine, double loads) {
  const Element type = step.element[kLeft];
  return cost::vector_term(machine.geometry(), step.unary && is_complex(type) ? real_of(type) : type, loads);
}

double price_reloading(const Step& step, const Machine& machine, Side side) {
  constexpr int64_t kLeastReuse = 4;
  const bool is_reused = volume(step.dims) >= kLeastReuse * footprint(step.dims, side);
  return side != kResult && is_reused && step.bytes(side) > machine.caches.l1 ? cost::kReload : 0;
}

// What the three forms' prices start from.
struct Work {
  explicit Work(const Step& step)
      : outputs(footprint(step.dims, kResult)),
        padded_outputs(outputs <= 2 ? outputs : round_up(outputs, kCellsAtOnce)),
        terms(volume(step.dims) / outputs),
        pieces(std::ceil(terms / kTermsPerRegister)) {}
  int64_t outputs;
  double padded_outputs, terms, pieces;
};

// The leading dimensions, up to the first that makes more streams than the hardware can follow.
Dims innermost(const Dims& dims) {
  Dims inner;
  for (const Dim& dim : dims) {
    if (volume(inner) <= kFarStreams) inner.push_back(dim);
  }
  return inner;
}

// What it costs that the innermost loops run across the cache lines of some tensor.
double price_jumps(const Step& step, const Machine& machine, Side lead) {
  if (volume(step.dims) * bytes_of(step.element[kResult]) <= machine.caches.l1) return 0;
  const Dims along = innermost(ordered_kept(step, lead));
  Dims inner = innermost(ordered_sums(step, Form::Lanes));
  for (const Dim& dim : along) inner.push_back(dim);
  double cycles = 0;
  for (Side side : kSides) {
    const int64_t item = bytes_of(step.element[side]), bytes = step.bytes(side);
    // Where even the nearest elements are a line apart, no order does better.
    const int64_t nearest = least_stride(inner, side);
    if (bytes <= machine.caches.l1 || footprint(inner, side) == 1 || nearest < kLineBytes / item ||
        nearest == least_stride(step.dims, side))
      continue;
    const bool is_read_for_each_product = side != kResult && footprint(along, side) > 1;
    const double accesses = is_read_for_each_product ? volume(step.dims) : bytes / item;
    cycles += accesses * (cost::kJump + (bytes > machine.caches.l2 ? item * cost::kUnfetchedByte : 0));
  }
  return cycles;
}

double price_scalar(const Step& step, const Machine& machine, Variant) {
  const Element type = step.element[kLeft];
  const auto [outputs, padded, terms, pieces] = Work(step);
  const double term = cost::kScalarTerm * (is_complex(type) || is_half(type) ? 2 : 1);
  const double output =
      terms * (term + 2 * log_term(step)) + pieces * (cost::kScalarOutput + 2 * log_sum(step));
  return padded * output + pieces * cost::kPiece + price_jumps(step, machine, kResult);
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
  const double vectors = (run / lanes + 1.5 * (run % lanes != 0)) *
                         (price_term(step, machine, 2 * cost::kLoad) + log_term(step));
  return padded * (terms / run * (vectors + cost::kDotRun) + cost::kDotOutput + 4 * log_sum(step));
}

// Lanes run along a kept dimension, even where a vector holds one element (portable complex128).
bool lanes_applies(const Step& step, const Census& census, const Machine& machine, Variant variant) {
  const bool has_own_order =
      variant.lead == kResult || (census.kept > 1 && !(step.unary && variant.lead == kRight));
  return has_own_order && census.kept > 0 && census.outputs >= machine.geometry().lanes(step.element[kLeft]);
}

// A result of any other type is converted one element at a time.
bool stores_vectors(const Step& step) {
  const Element from = step.element[kLeft], to = step.element[kResult];
  return to == from || to == accumulator_of(from) || (from == Element::F32 && is_half(to));
}

double price_lanes(const Step& step, const Machine& machine, Variant variant) {
  const Element type = step.element[kLeft];
  const int64_t lanes = machine.geometry().lanes(type);
  const auto [outputs, padded, terms, pieces] = Work(step);
  const Dims kept = ordered_kept(step, variant.lead);
  std::array<Access, 3> access;
  for (Side side : kSides) access[side] = access_of(step, machine.geometry(), kept, side);
  const LaneGroup group = lane_group(step, kept, lanes);
  const Addressing addressing = addressing_of(step, access, kept, lanes);
  const auto cycles_to = [&](Side side) {
    if (side == kResult && !stores_vectors(step)) return cost::kScatteredVector + lanes * cost::kScatter;
    if (addressing == Addressing::InLaps && !kept[group.short_dims].in(side))
      return 0.0;  // it stays in a register
    switch (access[side]) {
      case Access::Absent: return 0.0;
      case Access::Window: return cost::kWindow;
      case Access::WideWindow: {
        // Near the operand's end, both operands are gathered.
        const double width = window_vectors(kept, group, lanes, side);
        const bool is_padded = span_of(step.dims, side) * bytes_of(type) <= kMostPaddedBytes;
        const double at_edge =
            is_padded ? 0 : std::min(1.0, 2 * width * lanes / span_of(kept, side) / pieces);
        return cost::kWindow * width + at_edge * 2 * lanes * cost::kGather;
      }
      case Access::Scattered:
        return side == kResult ? cost::kScatteredVector + lanes * cost::kScatter : lanes * cost::kGather;
      case Access::Contiguous: return cost::kLoad + price_reloading(step, machine, side);
      default: return cost::kLoad;
    }
  };
  const int64_t positions = group.period * kept[group.short_dims].size;
  const double vectors = round_up(outputs / positions * ceil_div(positions, lanes), kCellsAtOnce);
  const double term = price_term(step, machine, cycles_to(kLeft) + cycles_to(kRight));
  const double share = addressing == Addressing::EachVector ? 1 : cost::kAdjacentShare;
  // Along a row, a vector has no cell of its own to look up.
  const double finding =
      cost::kLaneOutput *
      (addressing == Addressing::WholeRow ? std::min(1.0, 3.0 * lanes / positions) : pieces);
  const double vector = share * (terms * term + finding) + cycles_to(kResult) + terms * log_term(step) +
                        (2 * pieces - 1) * log_sum(step);
  return vectors * vector + pieces * cost::kPiece + price_jumps(step, machine, variant.lead);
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

// Listing a cell costs more than running it, so a small step lists few.
int64_t vectors_in_a_block(const StreamPlan& plan, const Dims& kept, int64_t lanes) {
  const bool prefetches = plan.prefetched[kLeft] || plan.prefetched[kRight];
  const int64_t wanted =
      prefetches ? kPrefetchedVectors / plan.terms.size() : volume(kept) / lanes / kLeastBlocks;
  const int64_t widening = plan.addressing == Addressing::WholeRow
                               ? std::min(kept[0].size / lanes, kMostRowVectors)
                           : plan.addressing == Addressing::InLaps ? kWideningOfLaps
                                                                   : 1;
  return std::clamp<int64_t>(wanted, 16, kLaneCells * widening);
}

// Each output of a long sum may be a stream of its own, so a block takes only a few of them, times those
// that share a stream.
int64_t elements_in_a_block(const StreamPlan& plan, const Step& step, const Dims& kept) {
  const Side larger = larger_operand(step);
  const bool own_streams =
      plan.piece_count > 1 && least_stride(kept, larger) > 4 * kLineBytes / bytes_of(step.element[kLeft]);
  const int64_t sharing = volume(kept) / footprint(kept, larger);
  return own_streams ? std::min(kElementCells, kCellsAtOnce * sharing) : kElementCells;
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
    const Dim across = kept[lane_group(step, kept, lanes).short_dims];
    const auto rank = [&](Side side) { return std::pair(plan.access[side], !across.in(side)); };
    if ((kernel->swapped = rank(kLeft) > rank(kRight))) {
      step.swap_operands();
      std::swap(plan.access[kLeft], plan.access[kRight]);
      for (Dim& dim : kept) std::swap(dim.stride[kLeft], dim.stride[kRight]);
    }
    plan.addressing = addressing_of(step, plan.access, kept, lanes);
  }
  const Dims sums = ordered_sums(step, Kind);
  for (Side side : {kLeft, kRight})
    plan.prefetched[side] = !sums.empty() && step.exceeds(side, machine.caches.l3 / 2);
  // Their strided passes hide a stream from the hardware.
  if (plan.addressing == Addressing::InLaps) {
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
    BlockPlanner(plan, step, machine, kept, lanes).plan(vectors_in_a_block(plan, kept, lanes));
    plan_lane_offsets(plan, step, kept, lanes);
  } else {
    BlockPlanner(plan, step, machine, kept, 1).plan(elements_in_a_block(plan, step, kept));
  }
  kernel->name = Kind == Form::Scalar ? "scalar" : Kind == Form::Dot ? "dot" : "lanes";
  kernel->loops = stream_loops(machine.isa);
  kernel->blocks = plan.block_count;

  kernel->pieces = plan.piece_count;
  return kernel;
}

}  // namespace

extern const Family kScalar = {[](const Step&, const Census&, const Machine&, Variant) { return true; },
                               price_scalar,
                               plan_stream<Form::Scalar>,
                               {cost::kPiece, cost::kScalarTerm, cost::kScalarOutput, true}};
extern const Family kDot = {dot_applies, price_dot, plan_stream<Form::Dot>};
extern const Family kLanes = {
    lanes_applies,
    price_lanes,
    plan_stream<Form::Lanes>,
    {cost::kPiece, cost::kAdjacentShare * 2 * cost::kLoad, cost::kAdjacentShare * cost::kLaneOutput}};

}  // namespace fasteinsum::cpu
