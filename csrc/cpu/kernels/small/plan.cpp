// Products whose right matrix is small, and stacks of them. GEMM would spend its time on packing, on tables
// of offsets and on aiming each tile. Here one loop runs a tile through a whole block, by plain strides:
//
//   for each block             a group of matrices, or some rows of one
//     for each matrix
//       for each strip of rows
//         for each tile of columns
//
// The left operand is read where it lies, and so is the right one if its rows suit the cache, and need no
// pairing.
#include <vector>

#include "cpu/costs.h"
#include "cpu/kernel.h"

namespace fasteinsum::cpu {
namespace {

// Measured on Zen 5.
constexpr double kSmallTile = 8, kSmallStore = 1, kSmallBlock = 150, kPackedElement = 1, kPackedSquare = 5;
constexpr double kWidening = 1;  // of a 16-bit factor or vector, each time that it is read
constexpr int64_t kSmallBytesAhead = 4 << 10, kMostLinesForRow = 8;
constexpr int64_t kMostSmallTerms = 512;  // more would round worse than BLAS

// A narrow row of 16-bit numbers needs the masks of AVX-512.
constexpr bool has_small_matrices(const Geometry& geometry, Element type) {
  return accumulator_of(type) == type ||
         (is_half(type) && geometry.vector_bytes == kAvx512Geometry.vector_bytes);
}

// Of a tile in registers, beside its vectors of the right operand and one factor.
constexpr int64_t most_vectors(const Geometry& geometry) { return geometry.tile_vectors > 2 ? 5 : 2; }
constexpr int64_t most_rows(const Geometry& geometry, int64_t vectors) {
  return std::min<int64_t>(geometry.tile_rows, (geometry.tile_rows * geometry.tile_vectors + 1) / vectors);
}

struct SmallPlan {
  Dim rows = {1, {}}, columns = {1, {}}, sum = {1, {}}, batch = {1, {}};
  std::vector<Dim> outer;
  int64_t tile_vectors, tile_rows, last_tile_rows;  // the last for the columns that whole tiles leave
  int64_t group, groups, block_rows, row_blocks;
  bool packs;
  int64_t packed_pitch;
  bool in_pairs;  // of bfloat16, as they lie in the left operand. The right one is copied to match.
  Offsets ahead = {}, lines_for_tile = {};  // of a later block, which each tile fetches before it runs
  // Where the left operand's rows have gaps, each strip fetches the first lines of later rows instead.
  int64_t rows_ahead = 0, lines_for_row = 0;
};

constexpr bool packs_in_squares(const SmallPlan& plan, int64_t lanes) {
  return plan.sum.stride[kRight] == 1 && plan.sum.size >= lanes && 4 * plan.columns.size >= lanes;
}

}  // namespace
}  // namespace fasteinsum::cpu

#define FE_LOOPS "cpu/kernels/small/loops.h"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {
namespace {

bool is_along_result(const Dim& dim) { return dim.stride[kResult] == 1; }
bool runs_along_left(const Step& step) { return ranges::find_if(step.dims, is_along_result)->is_row(); }

// With the columns along the result.
void find_roles(SmallPlan& plan, const Step& step) {
  const bool swaps = runs_along_left(step);
  Dims dims = step.dims;
  sort_by(dims, kResult);
  for (Dim dim : dims) {
    if (swaps) std::swap(dim.stride[kLeft], dim.stride[kRight]);
    if (dim.is_summed())
      plan.sum = dim;
    else if (is_along_result(dim))
      plan.columns = dim;
    else if (dim.is_row() && plan.rows.size == 1)
      plan.rows = dim;
    else if (plan.batch.size == 1)
      plan.batch = dim;
    else
      plan.outer.push_back(dim);
  }
}

// A block's left operand and result fill a part of L1, unless that leaves too few rows for the tiles.
void cut_blocks(SmallPlan& plan, Element type, const Machine& machine) {
  constexpr int64_t kLeastStrips = 8;
  const int64_t item = bytes_of(type), rows = plan.rows.size, terms = plan.sum.size,
                columns = plan.columns.size;
  const int64_t room = machine.caches.l1 / 2 / item, matrices = plan.batch.size * volume(plan.outer);
  const int64_t elements = (rows + columns) * terms + rows * columns,
                tile_rows = machine.geometry().tile_rows;
  plan.group = even_piece(
      plan.batch.size, std::max<int64_t>(std::min(room / 2 / elements, matrices / (4 * machine.threads)), 1));
  plan.groups = ceil_div(plan.batch.size, plan.group);
  const int64_t fitting = std::max(room / (terms + columns), kLeastStrips * tile_rows);
  int64_t count = ceil_div(rows, fitting);
  if (matrices < 4 * machine.threads)
    count = std::max<int64_t>(std::min(round_up(count, machine.threads), rows / tile_rows), 1);
  plan.block_rows = ceil_div(rows, count);
  plan.row_blocks = ceil_div(rows, plan.block_rows);
}

void shape_tiles(SmallPlan& plan, Element type, const Geometry& geometry) {
  const int64_t lanes = geometry.lanes(type), parts = is_complex(type) ? 2 : 1,
                vectors = ceil_div(plan.columns.size, lanes);
  const int64_t last_rows = plan.rows.size - (plan.row_blocks - 1) * plan.block_rows;
  const auto rows_for = [&](int64_t width) {
    return std::min(even_piece(plan.block_rows, most_rows(geometry, width) / parts), last_rows);
  };
  const int64_t most = most_vectors(geometry);
  plan.tile_vectors = vectors <= most ? vectors : even_piece(vectors, std::min<int64_t>(most, 4));
  plan.tile_rows = rows_for(plan.tile_vectors);
  plan.last_tile_rows =
      rows_for(std::max<int64_t>(ceil_div(plan.columns.size % (plan.tile_vectors * lanes), lanes), 1));
}

SmallPlan plan_blocks(const Step& step, const Machine& machine) {
  constexpr int64_t kCrowdingPitch = 1024, kUncrowdedTerms = 8, kRowsWorthPacking = 32, kRowsWorthPairing = 8;
  const Element type = step.element[kLeft];
  SmallPlan plan;
  find_roles(plan, step);
  cut_blocks(plan, type, machine);
  shape_tiles(plan, type, machine.geometry());
  const int64_t item = bytes_of(type), line = kLineBytes / item;
  const bool is_crowded = plan.sum.stride[kRight] * item % kCrowdingPitch == 0 &&
                          plan.sum.size > kUncrowdedTerms && plan.rows.size >= kRowsWorthPacking;
  plan.in_pairs = type == Element::BF16 && machine.pairs_bfloat16 && plan.sum.stride[kLeft] == 1 &&
                  plan.sum.size > 1 && plan.rows.size >= kRowsWorthPairing;
  plan.packs = plan.columns.stride[kRight] != 1 || (is_crowded && !plan.in_pairs);
  plan.packed_pitch = (ceil_div(plan.columns.size, line) | 1) * line;
  return plan;
}

bool applies(const Step& step, const Census& census, const Machine& machine, Variant) {
  const Element type = step.element[kLeft];
  const Dim* const along = ranges::find_if(step.dims, is_along_result);
  if (step.unary || census.summed > 1 || along == step.dims.end() || along->is_batch() ||
      !has_small_matrices(machine.geometry(), type) || step.element[kResult] != type ||
      step.semiring != Semiring::Plain || step.scaled ||
      (step.has_addend && along->addend_stride != 0 && along->addend_stride != 1) || !step.repeats.once() ||
      step.conjugated[kLeft] || step.conjugated[kRight] || (census.summed == 0 && !step.adds_to_zero))
    return false;
  const int64_t terms = census.products / census.outputs;
  return terms <= kMostSmallTerms && terms * along->size * bytes_of(type) <= machine.caches.l2 / 4 &&
         (along->size >= machine.geometry().lanes(type) || machine.geometry().permutes);
}

// The price counts no waiting for memory. So a tensor has to stay in L2, or be read in runs, or a small
// matrix at a time.
bool suits(const Step& step, const Machine& machine) {
  constexpr int64_t kMostSpread = 4, kMostStreams = 16;
  SmallPlan plan;
  find_roles(plan, step);
  const Dim matrix[] = {plan.rows, plan.columns, plan.sum};
  const int64_t item = bytes_of(step.element[kLeft]);
  return ranges::all_of(kSides, [&](Side side) {
    const Side in_step = side != kResult && runs_along_left(step) ? Side(1 - side) : side;
    const int64_t span = span_of(matrix, side);
    const auto is_run = [&](const Dim& dim) {
      return dim.stride[side] == 1 &&
             (dim.size * item >= kLineBytes || span <= kMostSpread * footprint(matrix, side));
    };
    const int64_t room = machine.caches.l2 / (side == kRight ? 8 : 1);  // every strip reads all of the right
    const bool is_small = span * item <= room && least_stride(matrix, side) * item < kLineBytes;
    return span_of(step.dims, in_step) * item <= machine.caches.l2 / 2 || is_run(plan.sum) ||
           is_run(plan.columns) || (is_run(plan.rows) && plan.sum.size <= kMostStreams) || is_small ||
           span == 1;
  });
}

double price(const Step& step, const Machine& machine, Variant) {
  const SmallPlan plan = plan_blocks(step, machine);
  const Element type = step.element[kLeft];
  const Geometry& geometry = machine.geometry();
  const int64_t lanes = geometry.lanes(type), parts = is_complex(type) ? 2 : 1, terms = plan.sum.size,
                columns = plan.columns.size, words = plan.in_pairs ? ceil_div(terms, 2) : terms;
  const auto tiles = [&](int64_t count, int64_t rows, int64_t vectors) {
    const double sums = rows * parts * vectors;
    const double term =
        std::max({sums * cost::multiply_add(geometry, type), (rows * parts + vectors) * cost::kLoad, 4.0}) +
        (is_half(type) && !plan.in_pairs) * (rows + vectors) * kWidening;
    const double store = kSmallStore + is_half(type) * cost::kNarrowedVector;
    return count * ceil_div(plan.block_rows, rows) * (words * term + kSmallTile + sums * store);
  };
  const int64_t width = plan.tile_vectors * lanes, rest = ceil_div(columns % width, lanes);
  const double block =
      tiles(columns / width, plan.tile_rows, plan.tile_vectors) + tiles(rest > 0, plan.last_tile_rows, rest);
  const double packing = !plan.packs                        ? 0
                         : plan.columns.stride[kRight] == 1 ? terms * ceil_div(columns, lanes) * cost::kPack
                         : packs_in_squares(plan, lanes)
                             ? round_up(terms, lanes) * ceil_div(columns, lanes) * kPackedSquare
                             : terms * columns * kPackedElement;
  const double pairing = plan.in_pairs * terms * ceil_div(columns, lanes) * cost::kPack;
  const double blocks = plan.groups * plan.row_blocks * volume(plan.outer),
               matrices = plan.batch.size * volume(plan.outer);
  const double packed = plan.batch.in(kRight) ? matrices : plan.groups * volume(plan.outer);
  const double cycles =
      matrices * plan.row_blocks * block + packed * (packing + pairing) + blocks * kSmallBlock;
  return with_idle_threads(cycles, blocks, machine);
}

// For each tensor that is too large to stay near the core, and whose blocks follow each other in memory.
void plan_fetches(SmallPlan& plan, const Step& step, const Machine& machine) {
  const Element type = step.element[kLeft];
  const int64_t width = plan.tile_vectors * machine.geometry().lanes(type);
  const int64_t tiles =
      plan.group * ceil_div(plan.block_rows, plan.tile_rows) * ceil_div(plan.columns.size, width);
  const int64_t row_bytes = plan.sum.size * bytes_of(type), pitch = plan.rows.stride[kLeft] * bytes_of(type);
  if (plan.sum.stride[kLeft] == 1 && pitch >= 2 * std::max<int64_t>(row_bytes, kLineBytes) &&
      span_of(step.dims, kLeft) * bytes_of(type) > machine.caches.l2) {
    plan.lines_for_row = std::min(ceil_div(row_bytes, kLineBytes), kMostLinesForRow);
    plan.rows_ahead = std::max(kSmallBytesAhead / (plan.lines_for_row * kLineBytes), plan.tile_rows);
  }
  for (Side side : kSides) {
    const bool by_rows = plan.row_blocks > 1;
    const Dim& along = by_rows ? plan.rows : plan.batch;
    const int64_t bytes = (by_rows ? plan.block_rows : plan.group) * along.stride[side] * bytes_of(type);
    const int64_t blocks = plan.groups * plan.row_blocks * footprint(plan.outer, side);
    if (bytes <= 0 || bytes * blocks > step.bytes(side) * 2 || !step.exceeds(side, machine.caches.l3 / 8) ||
        (by_rows && along.stride[side] == 1))
      continue;
    if (side == kLeft && plan.rows_ahead > 0) continue;
    plan.ahead[side] = round_up(kSmallBytesAhead, bytes);
    plan.lines_for_tile[side] = ceil_div(bytes, tiles * kLineBytes);
  }
}

std::unique_ptr<Kernel> plan(Step& step, const Machine& machine, Variant) {
  auto kernel = std::make_unique<PlannedKernel<SmallPlan> >();
  SmallPlan& plan = kernel->plan = plan_blocks(step, machine);
  if ((kernel->swapped = runs_along_left(step))) step.swap_operands();
  plan_fetches(plan, step, machine);
  kernel->name = "small matrices";
  kernel->loops = FE_FOR_SET(machine.isa, run_small_matrices);
  kernel->blocks = plan.row_blocks * plan.groups * volume(plan.outer);
  const int64_t copied_terms = plan.packs * plan.sum.size + plan.in_pairs * round_up(plan.sum.size, 2);
  kernel->scratch_bytes = plan.group * copied_terms * plan.packed_pitch * bytes_of(step.element[kLeft]);
  kernel->copied_bytes = (plan.packs + plan.in_pairs) * step.bytes(kRight);
  return kernel;
}

}  // namespace

extern const Family kSmallMatrices = {
    .applies = applies, .price = price, .plan = plan, .suits = suits, .may_take_addend = true};

}  // namespace fasteinsum::cpu
