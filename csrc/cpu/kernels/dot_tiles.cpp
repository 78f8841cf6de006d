// Products with a few columns, where both operands are contiguous along the sum: a few vectors against a
// matrix. A GEMM tile would leave most lanes empty, and a plain dot loads two vectors for each multiply-add.
// Here vectors run along the sum, and a tile of dots shares its loads.
#ifdef FE_SET  // the loops

template <Element Type>
class DotTiles {
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;
  using V = typename E::V;

 public:
  static void run(const DotTilePlan& plan, const Job& job) {
    if constexpr (has_dot_tiles(Type)) {
      const Store<Type> store(job);
      for (int64_t block = job.blocks.begin;
           block < job.blocks.end && !(block % 256 == 0 && job.should_stop()); ++block)
        run_block(plan, job, store, block);
    }
  }

 private:
  struct Tile {
    std::array<const Item*, kDotRows> strip = {};  // past the end, the last row again
    const Item* right = nullptr;
    int64_t pitch, terms;
    // The tiles of a strip each fetch some rows of the strip that lies ahead, so that memory is never idle.
    int64_t ahead;
    Range fetched = {};
    Real* totals = nullptr;
  };

  static void run_block(const DotTilePlan& plan, const Job& job, const Store<Type>& store, int64_t block) {
    const Dim &rows = plan.rows, &columns = plan.columns;
    Offsets origin = {};
    for (int64_t rest = block / plan.row_blocks; const Dim& dim : plan.outer) {
      for (Side side : kSides) origin[side] += rest % dim.size * dim.stride[side];
      rest /= dim.size;
    }
    const int64_t first = block % plan.row_blocks * kDotBlockRows,
                  count = std::min(kDotBlockRows, rows.size - first);
    const Item* left = static_cast<const Item*>(job.left) + origin[kLeft] + first * rows.stride[kLeft];
    const Item* right = static_cast<const Item*>(job.right) + origin[kRight];

    Real totals[kMostDotColumns][kDotBlockRows * E::kParts];
    Tile tile = {.pitch = columns.stride[kRight], .terms = plan.terms, .ahead = plan.ahead};
    for (int64_t row = 0; row < count; row += kDotRows) {
      for (int i = 0; i < kDotRows; ++i)
        tile.strip[i] = left + std::min(row + i, count - 1) * rows.stride[kLeft];
      tile.fetched = {};
      for (int64_t pass = 0, column = 0; pass < plan.passes; ++pass) {
        const int64_t width = start_of(pass + 1, columns.size, plan.passes) - column;
        tile.right = right + column * tile.pitch;
        tile.totals = &totals[column][row * E::kParts];
        if (plan.ahead != 0) tile.fetched = {tile.fetched.end, ceil_div((pass + 1) * kDotRows, plan.passes)};
        multiply_with<is_complex(Type) ? 2 : widest_dot_tile(kGeometry, Type)>(tile, width, plan.in_pairs);
        column += width;
      }
    }
    const int64_t whole = rows.stride[kResult] == 1 ? count / E::kLanes * E::kLanes : 0;
    for (int64_t column = 0; column < columns.size; ++column) {
      const int64_t at = origin[kResult] + first * rows.stride[kResult] + column * columns.stride[kResult];
      store.vectors(totals[column], kWidth<Real>, whole / E::kLanes,
                    {at, plan.result_rows.data(), E::kLanes});
      if (whole < count)
        store.elements(totals[column] + whole * E::kParts, count - whole,
                       {at, plan.result_rows.data() + whole});
    }
  }

  template <int Columns>
  static FE_INLINE void multiply_with(const Tile& tile, int64_t width, bool in_pairs) {
    if constexpr (Columns > 1 && !is_complex(Type)) {
      if (width < Columns) return multiply_with<Columns - 1>(tile, width, in_pairs);
    }
    if constexpr (Type == Element::BF16 && kHasWideVectors) {
      if (in_pairs) return multiply<Columns, true>(tile);
    }
    multiply<Columns, false>(tile);
  }

  // A complex column counts as two real ones, whose dots are the two parts of the result.
  template <int Columns, bool InPairs>
  static __attribute__((noinline)) void multiply(const Tile& tile) {
    constexpr int64_t kStep = InPairs ? 2 * E::kLanes : E::kLanes, kLineItems = kLineBytes / sizeof(Item);
    constexpr int kSums = std::bit_ceil<unsigned>(Columns * kDotRows);
    const auto left = tile.strip;
    const Item* const right = tile.right;
    const int64_t pitch = tile.pitch, terms = tile.terms, ahead = tile.ahead;
    const Range fetched = tile.fetched;
    V sums[kSums] = {};
    const auto load = [](const Item* from)
                          FE_INLINE_LAMBDA { return InPairs ? read<V>(from) : E::load(from); };
    const auto add_terms = [&](int64_t at, auto mask) FE_INLINE_LAMBDA {
      V factors[Columns];
      if constexpr (is_complex(Type)) {
        const V column = mask(load(right + at));
        factors[0] = conjugate(column);
        factors[1] = shuffle<SwappedPairs>(column, column);
      } else {
        FE_UNROLL
        for (int column = 0; column < Columns; ++column)
          factors[column] = mask(load(right + column * pitch + at));
      }
      FE_UNROLL
      for (int row = 0; row < kDotRows; ++row) {
        V value = mask(load(left[row] + at));
        keep_in_register(value);
        FE_UNROLL
        for (int column = 0; column < Columns; ++column) {
          V& sum = sums[is_complex(Type) ? 2 * row + column : column * kDotRows + row];
          if constexpr (InPairs)
            sum = add_bfloat16_pairs(sum, value, factors[column]);
          else
            sum += value * factors[column];
        }
      }
    };
    const auto all = [](V v) FE_INLINE_LAMBDA { return v; };
    int64_t at = 0;
    for (; at + 2 * kStep <= terms; at += 2 * kStep) {
      for (int64_t row = fetched.begin; row < fetched.end; ++row) {
        FE_UNROLL
        for (int64_t line = 0; line < 2 * kStep; line += kLineItems)
          prefetch_to_l2(tile.strip[row] + at + line + ahead);
      }
      add_terms(at, all);
      add_terms(at + kStep, all);
    }
    if (at + kStep <= terms) {
      add_terms(at, all);
      at += kStep;
    }
    if (at < terms) {  // the last vector moves back
      const int64_t repeated = (at + kStep - terms) * E::kLanes / kStep;
      const auto fresh = lane_positions<V, E::kParts>() >= repeat<V>(Real(repeated));
      add_terms(terms - kStep, [&](V v) FE_INLINE_LAMBDA { return fresh ? v : V{}; });
    }
    Real dots[kSums];
    add_across<Arithmetic, 1, kSums>(sums, dots);
    FE_UNROLL
    for (int column = 0; column < Columns / E::kParts; ++column)
      std::memcpy(tile.totals + column * kDotBlockRows, dots + column * kDotRows,
                  kDotRows * E::kParts * sizeof(Real));
  }
};

void run_dot_tiles(const DotTilePlan& plan, const Job& job) {
  with_element<DotTiles>(job.types.element[kLeft], plan, job);
}

#else  // the plan
#include <bit>
#include <cstring>
#include <vector>

#include "cpu/costs.h"
#include "cpu/kernel.h"

namespace fasteinsum::cpu {
namespace {

constexpr int kDotRows = 4;
constexpr int64_t kDotBlockRows = 32, kMostDotColumns = 64;
constexpr double kTileOutput = 2;          // cycles to add across and to store, measured on Zen 5
constexpr int64_t kBytesAhead = 32 << 10;  // on Zen 4, one short strip ahead gives half the bandwidth
constexpr int64_t kShortRowBytes = 512;
constexpr int64_t kMostVectorsInASum = 512;  // more would round worse than BLAS

constexpr bool has_dot_tiles(Element type) { return !is_integer(type); }
// With their operands, three columns fill 16 registers. Four make a whole vector of sums to add across.
constexpr int64_t widest_dot_tile(const Geometry& geometry, Element type) {
  return is_complex(type) ? 1 : geometry.tile_vectors > 2 ? 4 : 3;
}

struct DotTilePlan {
  Dim rows, columns = {1, {}};
  std::vector<Dim> outer;
  int64_t terms, row_blocks, ahead = 0;
  int64_t passes;  // over a strip, each with a tile of columns
  bool in_pairs;   // of bfloat16, as they lie in memory
  std::array<int64_t, kDotBlockRows> result_rows;
};

}  // namespace
}  // namespace fasteinsum::cpu

#define FE_LOOPS "cpu/kernels/dot_tiles.cpp"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {
namespace {

// The longest dimension that only the given operand has, or one of size 1.
Dim longest_of(const Step& step, Side side) {
  Dim longest = {1, {}};
  for (const Dim& dim : step.dims) {
    if (dim.is_kept() && dim.in(side) && !dim.in(Side(1 - side)) && dim.size > longest.size) longest = dim;
  }
  return longest;
}

Side side_of_rows(const Step& step) {
  return longest_of(step, kLeft).size >= longest_of(step, kRight).size ? kLeft : kRight;
}

bool multiplies_in_pairs(Element type, int64_t terms, const Machine& machine) {
  return type == Element::BF16 && machine.pairs_bfloat16 && terms % 2 == 0 &&
         terms >= 2 * machine.geometry().lanes(type);
}

bool applies(const Step& step, const Census& census, const Machine& machine, Variant) {
  const Element type = step.element[kLeft];
  if (step.unary || census.summed != 1 || !has_dot_tiles(type) || step.semiring != Semiring::Plain ||
      step.conjugated[kLeft] || step.conjugated[kRight])
    return false;
  const Dim& sum = *ranges::find_if(step.dims, &Dim::is_summed);
  const int64_t vectors = sum.size / machine.geometry().lanes(type);
  const Side side = side_of_rows(step);
  return sum.stride[kLeft] == 1 && sum.stride[kRight] == 1 && vectors > 0 && vectors <= kMostVectorsInASum &&
         longest_of(step, side).size >= kDotRows && longest_of(step, Side(1 - side)).size <= kMostDotColumns;
}

double price(const Step& step, const Machine& machine, Variant) {
  const Element type = step.element[kLeft];
  const Side side = side_of_rows(step);
  const int64_t rows = longest_of(step, side).size, columns = longest_of(step, Side(1 - side)).size;
  const Geometry& geometry = machine.geometry();
  const int64_t terms = ranges::find_if(step.dims, &Dim::is_summed)->size,
                passes = ceil_div(columns, widest_dot_tile(geometry, type));
  const bool in_pairs = multiplies_in_pairs(type, terms, machine);
  const int64_t vectors = ceil_div(terms, geometry.lanes(type) * (in_pairs ? 2 : 1));
  const double width = double(columns) / passes, load = is_complex(type) || in_pairs
                                                            ? cost::kLoad
                                                            : cost::vector_term(geometry, type, cost::kLoad);
  const double term =
      std::max({kDotRows * (is_complex(type) ? 2 : width) * cost::multiply_add(geometry, type),
                (kDotRows + width) * load, 4.0});
  double strip = passes * (vectors * term + cost::kDotTile) + kDotRows * columns * kTileOutput;
  // Each further tile reads the strip and its own columns again.
  if (passes > 1 && (kDotRows + columns) * terms * bytes_of(type) > machine.caches.l1)
    strip += passes * kDotRows * vectors * cost::kReload;
  const double matrices = volume(step.dims) / (rows * columns * terms);
  return with_idle_threads(matrices * (ceil_div(rows, kDotRows) * strip + cost::kGemmShare),
                           matrices * ceil_div(rows, kDotBlockRows), machine);
}

std::unique_ptr<Kernel> plan(Step& step, const Machine& machine, Variant) {
  auto kernel = std::make_unique<PlannedKernel<DotTilePlan> >();
  if ((kernel->swapped = side_of_rows(step) == kRight)) step.swap_operands();
  DotTilePlan& plan = kernel->plan;
  plan.rows = longest_of(step, kLeft);
  plan.columns = longest_of(step, kRight);
  Dims dims = step.dims;
  sort_by(dims, kLeft);
  for (const Dim& dim : dims) {
    if (dim.is_summed())
      plan.terms = dim.size;
    else if (dim != plan.rows && dim != plan.columns)
      plan.outer.push_back(dim);
  }
  // From the last cache, the hardware keeps up with one pass over a strip, but not with pauses between
  // passes.
  // Nor does it follow short rows that take turns, and a model's small layers come from memory too.
  const bool has_short_rows = plan.terms * bytes_of(step.element[kLeft]) <= kShortRowBytes;
  const Caches& caches = machine.caches;
  if (step.exceeds(kLeft, has_short_rows          ? caches.l2 / 4
                          : plan.columns.size > 3 ? caches.l2
                                                  : caches.l3 / 2)) {
    const int64_t strips = ceil_div(kBytesAhead, kDotRows * plan.terms * bytes_of(step.element[kLeft]));
    plan.ahead = strips * kDotRows * plan.rows.stride[kLeft];
  }
  plan.passes = ceil_div(plan.columns.size, widest_dot_tile(machine.geometry(), step.element[kLeft]));
  plan.in_pairs = multiplies_in_pairs(step.element[kLeft], plan.terms, machine);
  plan.row_blocks = ceil_div(plan.rows.size, kDotBlockRows);
  for (int64_t row = 0; row < kDotBlockRows; ++row) plan.result_rows[row] = row * plan.rows.stride[kResult];
  kernel->name = "dot tiles";
  kernel->loops = FE_FOR_SET(machine.isa, run_dot_tiles);
  kernel->blocks = plan.row_blocks * volume(plan.outer);
  return kernel;
}

}  // namespace

extern const Family kDotTiles = {applies, price, plan};

}  // namespace fasteinsum::cpu
#endif
