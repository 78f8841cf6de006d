#include "cpu/kernels/gemm/plan.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "cpu/costs.h"

namespace fasteinsum::cpu {
namespace {

// Blocking, measured on Zen and Skylake, and scaled by the cache sizes.
constexpr int64_t kLongestSum = 512;   // real terms in one register; more would round worse than BLAS
constexpr int64_t kLinesInPlace = 32;  // of a strip that can share one cache set's neighbourhood
constexpr int64_t kRowsInPlace = 768;  // offsets listed at a time
constexpr int64_t kWayBytes = 4096, kWaysInPlace = 4;  // of L1
constexpr int64_t kMostColumns = 8192, kStackedColumnBytes = 1024;
constexpr int64_t kPartialsBytes = 2 << 20;
constexpr int64_t kShortestSum = 32, kSumMultiple = 16, kStripsInL2 = 64;
constexpr int64_t kThinTiles = 4, kThinSum = 64;  // a product this many tiles wide takes this many terms
constexpr int64_t kMuchLarger = 2;
constexpr int64_t kSharesPerThread = 8;  // with so many, one more or less does not matter
constexpr int kUnequalShares = 4;        // for each thread, where they range from full to empty
constexpr int64_t kLongSumRatio = 8;     // of the sum to the longer side
constexpr int64_t kLeastSplitSum =
    256;  // terms for each thread, beside which adding up their parts is little
constexpr int64_t kMostGroupedL2 = 512
                                   << 10;  // a group's blocks overflow any L2, so more would only cost memory
// Fetching a block ahead pays if its elements are used too few times to hide their packing.
constexpr int64_t kMostReuseAhead = 256, kLeastBytesAhead = 8 << 10;
constexpr int64_t kUncachedL2s = 8;  // an operand of more than this many L2 caches is worth fetching ahead
constexpr int64_t kL2sInPieces = 2;  // if a block takes a piece of each row, which the hardware cannot follow
// For how many rows the right operand is read in place. Terms far apart crowd a few sets of the cache, which
// costs on every pass, so a wider pitch in bytes allows fewer.
constexpr int64_t kReuseTimesPitch = 64 << 10, kLeastReuseInPlace = 16, kMostReuseInPlace = 128;
constexpr int64_t kLeastPairedSide = 16;  // a thinner product does not repay the pairing
constexpr int64_t kLeastSideInDoubles = 24;
constexpr int64_t kDwarfing = 16;     // a tensor this many times smaller than another has no say in an order
constexpr double kUncachedJump = 50;  // against a jump within the cache

struct Roles {
  Dims batch, rows, columns, sums;
};

Roles order_roles(const Step& step, const Machine& machine, Side lead) {
  Roles roles = {select(step.dims, &Dim::is_batch), select(step.dims, &Dim::is_row),
                 select(step.dims, &Dim::is_column), select(step.dims, &Dim::is_summed)};
  const int64_t line = kLineBytes / bytes_of(step.element[kLeft]);
  const Side larger = step.bytes(kLeft) >= step.bytes(kRight) ? kLeft : kRight, smaller = Side(1 - larger);
  sort_by(roles.batch, least_stride(roles.batch, smaller) < line && least_stride(roles.batch, larger) >= line
                           ? smaller
                           : larger);

  const auto dwarfs = [&](Side large, Side small) {
    return step.bytes(large) > kDwarfing * step.bytes(small);
  };
  const Side follower = lead == kResult ? kRight : kResult;
  if (dwarfs(lead, follower)) {
    sort_by(roles.columns, lead);
  } else {
    interleave(roles.columns, lead, follower, 2 * line);
  }
  // Rows follow the tensor in which any other order would cost more jumps. Both count only while a row is
  // under a line.
  const auto jumps = [&](Side side) {
    return step.bytes(side) / double(least_stride(roles.rows, side)) *
           (step.exceeds(side, machine.caches.l2) ? kUncachedJump : 1);
  };
  const Side first = jumps(kLeft) >= jumps(kResult) ? kLeft : kResult,
             second = first == kLeft ? kResult : kLeft;
  sort_by(roles.rows, first);
  if (least_stride(roles.rows, second) < line && step.exceeds(second, machine.caches.l2 / 2))
    interleave(roles.rows, first, second, 2 * line);
  const bool by_smaller =
      least_stride(roles.sums, larger) >= line && least_stride(roles.sums, smaller) < line;
  if (dwarfs(larger, smaller)) {
    sort_by(roles.sums, larger);
  } else {
    interleave(roles.sums, by_smaller ? smaller : larger, by_smaller ? larger : smaller, line);
  }
  return roles;
}

// How many cache lines of one tensor the first `count` indices touch.
double lines_touched(const Dims& dims, Side side, int64_t count, int64_t line) {
  double lines = 1;
  for (const Dim& dim : dims) {
    if (count <= 1) break;
    const int64_t taken = std::min(count, dim.size);
    lines *= dim.distance(side) >= line ? taken : std::max(1.0, double(taken) * dim.distance(side) / line);
    count = ceil_div(count, dim.size);
  }
  return lines;
}

// How many lines of the left operand, among those of the first `count` indices, compete for one set of L1.
int64_t lines_in_one_set(const Dims& dims, int64_t count, int64_t element_bytes) {
  int64_t lines = 1;
  for (const Dim& dim : dims) {
    if (count <= 1) break;
    const int64_t sets = kWayBytes / std::gcd(kWayBytes, dim.stride[kLeft] * element_bytes);
    lines *= ceil_div(std::min(count, dim.size), sets);
    count = ceil_div(count, dim.size);
  }
  return lines;
}

bool reads_right_in_place(const Step& step, const Geometry& geometry, const Roles& roles) {
  const Element type = step.element[kLeft];
  if (!may_read_in_place(type) || step.semiring != Semiring::Plain || roles.sums.size() != 1) return false;
  const int64_t lanes = geometry.lanes(type), run = leading_run(roles.columns, kRight);
  const bool whole_tiles = run % (run == volume(roles.columns) ? lanes : geometry.tile_vectors * lanes) == 0;
  const int64_t pitch = roles.sums[0].distance(kRight) * bytes_of(type);
  return whole_tiles &&
         volume(roles.rows) <= std::clamp(kReuseTimesPitch / pitch, kLeastReuseInPlace, kMostReuseInPlace);
}

// Whether one instruction multiplies all the terms that fit a word.
bool multiplies_full_words(Element type, const Machine& machine) {
  return type == Element::BF16 ? machine.pairs_bfloat16 : type == Element::I8 && machine.has_vnni;
}

// Whether words can be packed as they lie in the left operand.
bool suits_adjacent_terms(const Step& step, const Machine& machine, const Roles& roles,
                          const GemmBlocks& blocks) {
  const Element type = step.element[kLeft];
  const bool suits_right = roles.sums[0].stride[kRight] == 1 ||
                           leading_run(roles.columns, kRight) >= machine.geometry().lanes(type);
  return multiplies_full_words(type, machine) && blocks.k >= kLeastPairedSide && blocks.group == 1 &&
         roles.sums.size() == 1 && roles.sums[0].stride[kLeft] == 1 && suits_right &&
         blocks.k * bytes_of(type) % sizeof(int32_t) == 0;
}

Method method_for(const Step& step, const Machine& machine, const GemmBlocks& blocks, Variant variant) {
  const Element type = step.element[kLeft];
  const int64_t shortest = std::min({blocks.m, blocks.n, blocks.k});
  if (variant.on_matrix_unit) return Method::MatrixUnit;
  if (step.semiring == Semiring::Log) return Method::Exponentials;
  if (type == Element::I64 && shortest >= kLeastSideInDoubles && blocks.group == 1) return Method::Doubles;
  if (!has_words(type) || (!blocks.has_adjacent_terms && shortest < kLeastPairedSide)) return Method::Direct;
  if (multiplies_full_words(type, machine)) return type == Element::I8 ? Method::Bytes : Method::Words;
  const bool has_pairs = type != Element::BF16 && machine.isa != Isa::Portable;
  return has_pairs || type == Element::Bool ? Method::Words : Method::Direct;
}

int64_t tile_height(const Geometry& geometry, Variant variant) {
  return variant.on_matrix_unit ? kUnitSide : geometry.tile_rows;
}

// Cuts a product into blocks that suit the caches, and into shares for the threads.
class Blocking {
 public:
  Blocking(const Step& step, const Machine& machine, const Roles& roles, Variant variant)
      : step_(step), machine_(machine), roles_(roles), tile_rows_(tile_height(machine.geometry(), variant)) {
    blocks_.m = volume(roles.rows);
    blocks_.n = volume(roles.columns);
    blocks_.k = volume(roles.sums);

    blocks_.triangular =
        step.triangular && roles.rows[0].distance(kResult) > roles.columns[0].distance(kResult);
    group_matrices();
    blocks_.has_adjacent_terms =
        !variant.on_matrix_unit && suits_adjacent_terms(step, machine, roles, blocks_);
    blocks_.method = method_for(step, machine, blocks_, variant);
    blocks_.right_in_place = blocks_.group == 1 && reads_right_in_place(step, machine.geometry(), roles);
    cut_sum();
    cut_sides();
    share_among_threads();
    blocks_.block_rows = std::min(blocks_.block_rows, blocks_.share_rows);
    blocks_.row_shares = ceil_div(blocks_.m, blocks_.share_rows);
    blocks_.column_shares = ceil_div(blocks_.n, blocks_.block_columns);
  }

  const GemmBlocks& blocks() const { return blocks_; }

 private:
  int64_t room() const {
    return machine_.block_share *
           (blocks_.group > 1 ? std::min(machine_.caches.l2, kMostGroupedL2) : machine_.caches.l2);
  }
  // The right operand's packed block takes half of it. A block in place shares that with the next one.
  // Once it is narrowed to several terms a word, it takes less of the cache than of memory.
  int64_t right_room() const {
    return room() * narrowing() / (blocks_.right_in_place ? 4 : 2) / (bytes_ * parts_);
  }
  int64_t narrowing() const {
    const bool is_narrow =
        blocks_.has_adjacent_terms || (blocks_.method == Method::Bytes && blocks_.group == 1);
    return is_narrow ? terms_in_word(type_, blocks_.method) : 1;
  }

  void group_matrices() {
    const Dims& batch = roles_.batch;
    blocks_.group = 1;
    for (Side side : {kLeft, kRight}) {
      blocks_.grouped[side] = !batch.empty() && batch[0].stride[side] == 1 && batch[0].size >= lanes_ &&
                              step_.bytes(side) > machine_.caches.l1;
      if (blocks_.grouped[side])
        blocks_.group = std::min(batch[0].size, std::max(lanes_, std::min(line_, kLargestGroup)));
    }
    // Where a much larger operand runs on into the next dimension, so do the groups, which then take whole
    // lines.
    blocks_.group_run = batch.empty() ? 1 : batch[0].size;
    for (Side side : {kLeft, kRight}) {
      if (blocks_.grouped[side] && step_.bytes(side) >= kMuchLarger * step_.bytes(Side(1 - side)))
        blocks_.group_run = leading_run(batch, side);
    }
    blocks_.groups_in_run = ceil_div(blocks_.group_run, blocks_.group);
    blocks_.group_count = volume(batch) / blocks_.group_run * blocks_.groups_in_run;
  }

  // A longer strip means fewer passes over the result. A block in place is wide, for long stretches of
  // memory.
  int64_t sum_for_caches() const {
    const Caches& caches = machine_.caches;
    const int64_t strip_bytes = blocks_.right_in_place ? 0 : std::min(caches.l1 / 2, caches.l2 / kStripsInL2);
    // Where a group's blocks have to shrink, a short sum leaves room for columns enough to share evenly.
    const double share = std::pow(machine_.block_share, blocks_.group > 1 ? 2 : 1);
    const int64_t strip_sum = std::max<int64_t>(kShortestSum, share * strip_bytes / (tile_rows_ * bytes_));
    // An instruction that adds several terms rounds as one term would.
    const int64_t longer = blocks_.has_adjacent_terms ? narrowing() : blocks_.method == Method::Bytes ? 2 : 1;
    const int64_t fitting = std::max(strip_sum * longer, right_room() / round_up(blocks_.n, tile_columns_));
    return even_piece(blocks_.k, std::min(kLongestSum * longer / parts_, fitting), kSumMultiple);
  }

  // A long sum with a small result is shared among the threads in place of the result.
  bool splits_sum(int64_t terms) const {
    const int64_t least = std::max(kLongSumRatio * std::max(blocks_.m, blocks_.n),
                                   std::min(terms, kLeastSplitSum) * machine_.threads);
    return blocks_.group_count < machine_.threads && blocks_.k >= least &&
           blocks_.m * blocks_.n <= right_room() / machine_.block_share;
  }

  void cut_sum() {
    const Caches& caches = machine_.caches;
    int64_t terms = sum_for_caches();
    const bool scattered =
        lines_touched(roles_.sums, kLeft, terms, line_) > std::max(kLinesInPlace, 4 * terms / line_);
    const bool crowded =
        blocks_.n > tile_columns_ && lines_in_one_set(roles_.sums, terms, bytes_) > kWaysInPlace;
    blocks_.pack_left = accumulator_of(type_) != type_ || blocks_.method != Method::Direct ||
                        blocks_.grouped[kLeft] || ((scattered || crowded) && step_.bytes(kLeft) > caches.l1);
    blocks_.prefetch_left =
        !blocks_.pack_left && !blocks_.right_in_place && step_.bytes(kLeft) > caches.l2 / 2;
    // Reading across the rows of a thin product is bound by memory, which wants long stretches.
    if (blocks_.pack_left && blocks_.method != Method::Exponentials && scattered && !blocks_.grouped[kLeft] &&
        blocks_.n <= kThinTiles * tile_columns_)
      terms = even_piece(blocks_.k, kThinSum, kSumMultiple);
    // Threads that split a sum get equally many blocks.
    splits_sum_ = splits_sum(terms);
    if (const int64_t count = ceil_div(blocks_.k, terms);
        splits_sum_ && count < kSharesPerThread * machine_.threads)
      terms = round_up(ceil_div(blocks_.k, round_up(count, machine_.threads)), kSumMultiple);
    blocks_.block_sum = terms;
    blocks_.sum_blocks = ceil_div(blocks_.k, terms);
  }

  void cut_sides() {
    int64_t most_columns = std::clamp(right_room() / blocks_.block_sum, tile_columns_, kMostColumns);
    // Where the columns run through a stack of small matrices, a narrow block passes through memory in order.
    const int64_t run = leading_run(roles_.columns, kRight);
    if (blocks_.right_in_place && run < blocks_.n && roles_.sums[0].distance(kRight) == run)
      most_columns = std::min(most_columns, round_up(kStackedColumnBytes / bytes_, run));
    blocks_.block_columns = even_piece(blocks_.n, most_columns, tile_columns_);
    const int64_t left_room = room() / 4 * (blocks_.has_adjacent_terms ? narrowing() : 1) /
                              (blocks_.block_sum * bytes_),
                  multiple = std::lcm(tile_rows_, lanes_);
    blocks_.block_rows = even_piece(
        blocks_.m, blocks_.pack_left ? std::clamp(left_room, multiple, kRowsInPlace) : kRowsInPlace,
        multiple);

    blocks_.holds_partials =
        blocks_.sum_blocks > 1 && (step_.element[kResult] != accumulator_of(type_) || !step_.repeats.once());
    const int64_t partials_rows = kPartialsBytes * machine_.block_share /
                                  (blocks_.group * round_up(blocks_.block_columns, tile_columns_) * bytes_);
    blocks_.share_rows = blocks_.holds_partials
                             ? even_piece(blocks_.m, std::max(partials_rows, multiple), tile_rows_)
                             : blocks_.m;
  }

  // Threads get whole matrices if there are enough. Otherwise each is cut into the grid that ends soonest,
  // given the packing that a cut repeats.
  void share_among_threads() {
    int threads = machine_.threads;
    if (threads == 1 || splits_sum_) return;
    if (blocks_.triangular) threads *= kUnequalShares;
    const int64_t most_rows = blocks_.share_rows, shares = count_shares(most_rows, blocks_.block_columns);
    if (shares % threads == 0 || shares >= kSharesPerThread * threads) return;

    double least = price_grid(most_rows, blocks_.block_columns, threads);
    for (int64_t columns = blocks_.block_columns; columns > 0;) {
      const int64_t strips = blocks_.group_count * ceil_div(blocks_.n, columns);
      if (strips > kSharesPerThread * threads) break;
      for (int64_t each = 1; each <= kSharesPerThread; ++each) {
        const int64_t cuts = std::max<int64_t>(1, each * threads / strips);
        const int64_t rows = std::min(most_rows, round_up(ceil_div(blocks_.m, cuts), tile_rows_));
        if (const double cycles = price_grid(rows, columns, threads); cycles < least) {
          least = cycles;
          blocks_.share_rows = rows;
          blocks_.block_columns = columns;
        }
      }
      const int64_t narrower = round_up(columns, tile_columns_) - tile_columns_;
      columns = narrower > 0 ? even_piece(blocks_.n, narrower, tile_columns_) : 0;
    }
  }

  int64_t count_shares(int64_t rows, int64_t columns) const {
    return blocks_.group_count * ceil_div(blocks_.m, rows) * ceil_div(blocks_.n, columns);
  }

  // The cycles of the thread that gets the most shares of this size.
  double price_grid(int64_t rows, int64_t columns, int threads) const {
    const Geometry& geometry = machine_.geometry();
    const double fetch = cost::kCachedByte * geometry.vector_bytes, pack = fetch + cost::kPack;
    const double term = rows * std::min(columns, blocks_.n) * parts_ * cost::multiply_add(geometry, type_) +
                        columns * (blocks_.right_in_place ? fetch : pack) +
                        rows * (blocks_.pack_left ? pack : fetch);
    return ceil_div(count_shares(rows, columns), threads) *
           (blocks_.group * blocks_.k * term / lanes_ + cost::kGemmShare * blocks_.sum_blocks);
  }

  GemmBlocks blocks_ = {};  // which each of the steps above fills in further
  bool splits_sum_ = false;
  const Step& step_;
  const Machine& machine_;
  const Roles& roles_;
  const Element type_ = step_.element[kLeft];
  const int64_t parts_ = is_complex(type_) ? 2 : 1, bytes_ = bytes_of(accumulator_of(type_));
  const int64_t line_ = kLineBytes / bytes_of(type_), lanes_ = machine_.geometry().lanes(type_);
  const int64_t tile_rows_, tile_columns_ = machine_.geometry().tile_vectors * lanes_;
};

// Cycles to pack one vector that runs `along` some dimensions, in a block that runs `across` others.
double pack_cycles(const Dims& along, const Dims& across, Side side, int64_t lanes, bool grouped) {
  const double gather = cost::kPack + lanes * cost::kGather;
  const int64_t run = leading_run(along, side), turned_run = leading_run(across, side);
  if (grouped) return 2 * cost::kTranspose;
  if (run >= lanes) {
    const double broken = run % lanes == 0 ? 0 : std::min(1.0, double(lanes) / run);
    return cost::kPack + broken * (gather - cost::kPack);
  }
  return turned_run >= lanes ? cost::kTranspose * round_up(turned_run, lanes) / turned_run : gather;
}

void plan_lookahead(GemmPlan& plan, const Step& step, const Machine& machine) {
  const bool by_left = plan.pack_left && step.bytes(kLeft) > step.bytes(kRight);
  const Side side = plan.lookahead = by_left ? kLeft : kRight;
  const int64_t item = bytes_of(step.element[side]), reuse = by_left ? plan.block_columns : plan.share_rows;
  const int64_t bytes = plan.block_sum * (by_left ? plan.block_rows : plan.block_columns) * item;
  const int64_t run =
      std::max(leading_run(plan.sums, side), leading_run(by_left ? plan.rows : plan.columns, side));
  const bool is_in_pieces = !by_left && leading_run(plan.columns, side) > plan.block_columns;
  const int64_t least_bytes = machine.caches.l2 * (is_in_pieces ? kL2sInPieces : kUncachedL2s);
  if (plan.group == 1 && step.exceeds(side, least_bytes) && reuse <= kMostReuseAhead &&
      bytes >= kLeastBytesAhead && 2 * run * item >= kLineBytes) {
    plan.lookahead_lines = 2 * bytes / kLineBytes;
  }
  const Geometry& geometry = machine.geometry();
  const int64_t strips = ceil_div(plan.share_rows, geometry.tile_rows);
  plan.lines_per_turn =
      side == kRight ? ceil_div(2 * geometry.tile_vectors * geometry.vector_bytes, strips * kLineBytes) : 1;
}

bool addend_varies(const Step& step, bool (Dim::*has_role)() const) {
  return ranges::any_of(step.dims,
                        [&](const Dim& dim) { return (dim.*has_role)() && dim.addend_stride != 0; });
}

// With a single dimension of columns, following the operand is following the result.
bool gemm_applies(const Step& step, const Census& census, const Machine& machine, Variant variant) {
  if (step.unary || std::min({census.rows, census.columns, census.summed}) == 0) return false;
  if (step.has_addend &&
      (!step.repeats.once() || step.semiring != Semiring::Plain || step.element[kLeft] == Element::Bool ||
       step.element[kResult] != step.element[kLeft] ||
       (addend_varies(step, &Dim::is_row) && addend_varies(step, &Dim::is_column))))
    return false;
  if (variant.on_matrix_unit) {
    return suits_matrix_unit(step.element[kLeft]) && census.products >= kUnitSide * census.outputs &&
           machine.has_matrix_unit && machine.has_matrix_unit();
  }
  return variant.lead == kResult || (variant.swapped ? census.rows : census.columns) > 1;
}

// One tile, through the whole sum. Integers are taken to be small enough for doubles.
double price_tile(const Step& step, const Machine& machine, const GemmBlocks& blocks, int64_t rows,
                  int64_t width) {
  if (rows == 0 || width == 0) return 0;
  const Element type = step.element[kLeft];
  const auto term = [&](double multiply_add) {
    return std::max({rows * width * multiply_add, (rows + width) * cost::kLoad, 4.0});
  };
  const auto storing = [&](double vector) {
    return blocks.sum_blocks * (cost::kTile + rows * width * vector);
  };
  const double of_floats = cost::multiply_add(machine.geometry(), Element::F32);
  const int64_t words = has_words(type) ? ceil_div(blocks.k, terms_in_word(type, blocks.method)) : blocks.k;
  switch (blocks.method) {
    case Method::Words: {
      const bool is_one_instruction = type == Element::BF16 || type == Element::Bool || machine.has_vnni;
      return words * term(is_one_instruction ? of_floats : 2 * of_floats) + storing(1);
    }
    case Method::Bytes: return words * term(of_floats) + storing(1);
    case Method::MatrixUnit: return ceil_div(words, kUnitSide) * width * cost::kUnitProduct + storing(3);
    case Method::Doubles: return blocks.k * term(of_floats) + storing(3);
    case Method::Exponentials: return blocks.k * term(of_floats) + storing(cost::kLogarithm);
    default:
      return blocks.k * (is_complex(type) ? 2 : 1) * term(cost::multiply_add(machine.geometry(), type)) +
             storing(1);
  }
}

// What a method adds to the packing of one vector.
double preparing_cycles(Method method) {
  return method == Method::Direct ? 0 : method == Method::Exponentials ? cost::kExponential : cost::kPack / 2;
}

double price_gemm(const Step& given, const Machine& machine, Variant variant) {
  Step step = given;
  if (variant.swapped) step.swap_operands();
  const Roles roles = order_roles(step, machine, variant.lead);
  const GemmBlocks blocks = Blocking(step, machine.with_threads(1), roles, variant).blocks();
  const Geometry& geometry = machine.geometry();
  const Element type = step.element[kLeft];
  const int64_t lanes = geometry.lanes(type), parts = is_complex(type) ? 2 : 1,
                vectors = ceil_div(blocks.n, lanes);

  const auto tile = [&](int64_t rows, int64_t width) {
    return price_tile(step, machine, blocks, rows, width);
  };
  const auto strip = [&](int64_t rows) {
    return vectors / geometry.tile_vectors * tile(rows, geometry.tile_vectors) +
           tile(rows, vectors % geometry.tile_vectors);
  };
  const int64_t height = tile_height(geometry, variant);
  double cycles = blocks.m / height * strip(height) + strip(blocks.m % height);

  // Where words are moved whole, there is nothing to prepare.
  const int64_t words = blocks.has_adjacent_terms ? blocks.k / terms_in_word(type, blocks.method) : blocks.k;
  const double preparing = blocks.has_adjacent_terms ? 0 : preparing_cycles(blocks.method);
  if (!blocks.right_in_place) {
    cycles += double(blocks.row_shares) * (roles.sums[0].stride[kRight] == 1 ? words : blocks.k) * vectors *
              (pack_cycles(roles.columns, roles.sums, kRight, lanes, blocks.grouped[kRight]) + parts - 1 +
               preparing);
  }
  if (blocks.pack_left) {
    cycles += double(blocks.column_shares) * blocks.m * ceil_div(words, lanes) *
              (pack_cycles(roles.sums, roles.rows, kLeft, lanes, blocks.grouped[kLeft]) + preparing);
  }
  const int64_t run = leading_run(roles.columns, kResult), tile_columns = geometry.tile_vectors * lanes;
  const bool moves_back = run == blocks.n && run > lanes;
  if (is_half(step.element[kResult])) {
    cycles += double(blocks.m) *
              (vectors * cost::kNarrowedVector + blocks.n / run * (run % lanes) * cost::kScatter);
  } else if (run % lanes != 0 && !moves_back) {
    const double pieces = std::popcount(uint64_t(run % lanes)) + std::min(run, tile_columns) / lanes +
                          (run < blocks.n && run > lanes ? 2 : 0);
    cycles += double(blocks.sum_blocks) * blocks.m * (blocks.n / run) * pieces * cost::kTileStore;
  }
  cycles += cost::kGemmShare * blocks.row_shares * blocks.column_shares * blocks.sum_blocks;
  cycles *= volume(roles.batch);

  // A large tensor whose innermost dimension is an ungrouped batch dimension is fetched once for each index
  // of it.
  for (Side side : kSides) {
    const int64_t line = kLineBytes / bytes_of(step.element[side]), stride = least_stride(roles.batch, side);
    const bool wasteful = stride < line && (side == kResult || !blocks.grouped[side]);
    if (wasteful && step.bytes(side) / volume(roles.batch) * (line / stride) > machine.caches.l1) {
      cycles += step.bytes(side) * cost::kCachedByte * std::min(line / stride, volume(roles.batch));
    }
  }
  // Along a single dimension, one list of offsets serves every block but the last.
  const auto listed = [](const Dims& dims, int64_t block) {
    return dims.size() == 1 ? std::min(volume(dims), 2 * block) : volume(dims);
  };
  const int64_t indices = listed(roles.rows, blocks.block_rows) +
                          listed(roles.columns, blocks.block_columns) + listed(roles.sums, blocks.block_sum);
  return cycles + cost::kGemmCall + cost::kIndex * indices;
}

int64_t real_bytes_of(Element type) {
  return bytes_of(is_complex(type) ? real_of(type) : accumulator_of(type));
}

void size_packed_blocks(GemmPlan& plan, Element type, const Geometry& geometry) {
  const int64_t parts = is_complex(type) ? 2 : 1, line = kLineBytes / real_bytes_of(type);
  const int64_t tile_reals = geometry.tile_vectors * geometry.vector_bytes / real_bytes_of(type);
  const int64_t panels = ceil_div(plan.block_columns * parts, tile_reals);
  // A row of bytes has one more word, to start its sums from.
  const int64_t terms = plan.has_adjacent_terms ? plan.block_sum / terms_in_word(type, plan.method) + 1
                                                : plan.block_sum * parts;
  // An odd number of lines between rows, panels and matrices spreads them over the cache's sets.
  const auto odd_lines = [line](int64_t reals) { return (ceil_div(reals, line) | 1) * line; };
  const int64_t shifts =
      plan.method == Method::Exponentials ? 1 : 0;  // that each row and each panel also holds
  const int64_t packed_rows = round_up(plan.block_rows, plan.method == Method::MatrixUnit ? kUnitSide : 1);
  plan.left_pitch = odd_lines(round_up(terms, line) + shifts);
  plan.left_block = plan.pack_left ? odd_lines(packed_rows * plan.left_pitch) : 0;
  plan.panel = plan.right_in_place ? 0 : odd_lines((terms + shifts) * tile_reals);
  plan.right_block = odd_lines(panels * plan.panel);
  plan.partials_pitch = odd_lines(panels * tile_reals);
  plan.partials_block = plan.holds_partials ? plan.share_rows * plan.partials_pitch : 0;
}

// Returns its size.
int64_t lay_out_scratch(GemmPlan& plan, const Step& step) {
  const Element type = step.element[kLeft];
  const int64_t addend_bytes =
      std::max(plan.block_columns * bytes_of(accumulator_of(type)), kUnitSide * kLineBytes) + 2 * kLineBytes;
  int64_t end = 0;
  const auto take = [&](int64_t bytes) { return std::exchange(end, end + round_up(bytes, kLineBytes)); };
  const auto take_blocks = [&](int64_t reals) { return take(plan.group * reals * real_bytes_of(type)); };
  plan.scratch = {.rows = take(table_bytes(plan.block_rows)),
                  .columns = take(table_bytes(plan.block_columns)),
                  .sums = take(table_bytes(plan.block_sum)),
                  .group = take(table_bytes(plan.group)),
                  .lookahead = take(plan.lookahead_lines * sizeof(int64_t)),
                  .left_terms = take(table_bytes(plan.block_sum)),
                  .addend = take(step.has_addend ? addend_bytes : 0),
                  .left = take_blocks(plan.left_block),
                  .right = take_blocks(plan.right_block),
                  .partials = take_blocks(plan.partials_block)};
  // Log space keeps the exponentials of both packed blocks, in the same layout.
  plan.exponentials_at = (end - plan.scratch.left) / real_bytes_of(type);
  if (plan.method == Method::Exponentials) take_blocks(plan.left_block + plan.right_block);
  return end;
}

std::unique_ptr<Kernel> plan_gemm(Step& step, const Machine& machine, Variant variant) {
  auto kernel = std::make_unique<PlannedKernel<GemmPlan>>();
  if ((kernel->swapped = variant.swapped)) step.swap_operands();
  const Roles roles = order_roles(step, machine, variant.lead);
  GemmPlan& plan = kernel->plan;
  static_cast<GemmBlocks&>(plan) = Blocking(step, machine, roles, variant).blocks();
  plan.batch.assign(roles.batch.begin(), roles.batch.end());
  plan.rows.assign(roles.rows.begin(), roles.rows.end());
  plan.columns.assign(roles.columns.begin(), roles.columns.end());
  plan.sums.assign(roles.sums.begin(), roles.sums.end());

  plan.addend_by_rows = addend_varies(step, &Dim::is_row);
  plan.fuses_pairs = machine.has_vnni;
  plan_lookahead(plan, step, machine);
  size_packed_blocks(plan, step.element[kLeft], machine.geometry());
  kernel->scratch_bytes = lay_out_scratch(plan, step);
  const int64_t run = leading_run(roles.columns, kResult);
  // Along a wide row the hardware prefetches by itself.
  plan.prefetch_result =
      step.exceeds(kResult, machine.caches.l2) &&
      std::min(run, plan.block_columns) <=
          4 * machine.geometry().tile_vectors * machine.geometry().lanes(step.element[kLeft]);
  kernel->copied_bytes = (plan.right_in_place ? 0 : step.bytes(kRight) * plan.row_shares) +
                         (plan.pack_left ? step.bytes(kLeft) * plan.column_shares : 0);
  kernel->name = variant.on_matrix_unit ? "gemm on matrix unit" : plan.group > 1 ? "gemm, grouped" : "gemm";
  kernel->loops = gemm_loops(machine.isa);
  kernel->blocks = plan.share_count();
  kernel->has_unequal_blocks = plan.triangular || plan.group_run % plan.group != 0;
  kernel->pieces = plan.sum_blocks;
  return kernel;
}

}  // namespace

extern const Family kGemm = {
    .applies = gemm_applies,
    .price = price_gemm,
    .plan = plan_gemm,
    .floor = {cost::kGemmCall + cost::kGemmShare + 3 * cost::kIndex, cost::kMultiplyAdd, 1},
    .skips_triangle = true,
    .may_take_addend = true};

}  // namespace fasteinsum::cpu
