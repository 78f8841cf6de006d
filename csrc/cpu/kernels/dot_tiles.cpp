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
    for (int64_t row = 0; row < count; row += kDotRows) {
      const Item* strip[kDotRows];  // past the end, the last row again
      for (int i = 0; i < kDotRows; ++i) strip[i] = left + std::min(row + i, count - 1) * rows.stride[kLeft];
      for (int64_t column = 0, width; column < columns.size; column += width) {
        width = dot_tile_width(Type, columns.size - column);
        auto tile = multiply<2>;
        if constexpr (!is_complex(Type))
          tile = width == 3 ? multiply<3> : width == 2 ? multiply<2> : multiply<1>;
        tile(strip, right + column * columns.stride[kRight], columns.stride[kRight], plan.terms,
             column == 0 ? plan.ahead : 0, &totals[column][row * E::kParts]);
      }
    }
    for (int64_t column = 0; column < columns.size; ++column) {
      const int64_t at = origin[kResult] + first * rows.stride[kResult] + column * columns.stride[kResult];
      store.elements(totals[column], count, {at, plan.result_rows.data()});
    }
  }

  // It fetches the strip that lies `ahead`, unless that is 0. A complex column counts as two real ones, whose
  // dots are the two parts of the result.
  template <int Columns>
  static void multiply(const Item* const* strip, const Item* right, int64_t pitch, int64_t terms,
                       int64_t ahead, Real* totals) {
    const Item* left[kDotRows];
    V sum[Columns][kDotRows];
    FE_UNROLL
    for (int n = 0; n < Columns * kDotRows; ++n) {
      sum[n / kDotRows][n % kDotRows] = V{};
      left[n % kDotRows] = strip[n % kDotRows];
    }
    const auto add_terms = [&](int64_t at, auto mask) FE_INLINE_LAMBDA {
      V factors[Columns];
      if constexpr (is_complex(Type)) {
        const V column = mask(E::load(right + at));
        factors[0] = conjugate(column);
        factors[1] = shuffle<SwappedPairs>(column, column);
      } else {
        FE_UNROLL
        for (int column = 0; column < Columns; ++column)
          factors[column] = mask(E::load(right + column * pitch + at));
      }
      FE_UNROLL
      for (int row = 0; row < kDotRows; ++row) {
        V value = mask(E::load(left[row] + at));
        keep_in_register(value);
        FE_UNROLL
        for (int column = 0; column < Columns; ++column) sum[column][row] += value * factors[column];
      }
    };
    const auto all = [](V v) FE_INLINE_LAMBDA { return v; };
    int64_t at = 0;
    for (; at + 2 * E::kLanes <= terms; at += 2 * E::kLanes) {
      for (size_t line = 0; ahead != 0 && line < 2 * E::kLanes; line += kLineBytes / sizeof(Item)) {
        FE_UNROLL
        for (int row = 0; row < kDotRows; ++row) prefetch_to_l2(left[row] + at + line + ahead);
      }
      add_terms(at, all);
      add_terms(at + E::kLanes, all);
    }
    if (at + E::kLanes <= terms) {
      add_terms(at, all);
      at += E::kLanes;
    }
    if (at < terms) {  // the last vector moves back
      const auto fresh = lane_positions<V, E::kParts>() >= repeat<V>(Real(at + E::kLanes - terms));
      add_terms(terms - E::kLanes, [&](V v) FE_INLINE_LAMBDA { return fresh ? v : V{}; });
    }
    FE_UNROLL
    for (int column = 0; column < Columns; ++column) {
      Real dots[kDotRows];
      add_across<Arithmetic, 1, kDotRows>(sum[column], dots);
      for (int row = 0; row < kDotRows; ++row)
        totals[is_complex(Type) ? 2 * row + column : column * kDotBlockRows + row] = dots[row];
    }
  }
};

void run_dot_tiles(const DotTilePlan& plan, const Job& job) {
  with_element<DotTiles>(job.types.element[kLeft], plan, job);
}

#else  // the plan
#include <vector>

#include "cpu/costs.h"
#include "cpu/kernel.h"

namespace fasteinsum::cpu {
namespace {

constexpr int kDotRows = 4;  // by at most three columns, which with their operands fill 16 registers
constexpr int64_t kDotBlockRows = 32, kMostDotColumns = 15;
constexpr int64_t kBytesAhead = 32 << 10;    // on Zen 4, one short strip ahead gives half the bandwidth
constexpr int64_t kMostVectorsInASum = 512;  // more would round worse than BLAS

constexpr bool has_dot_tiles(Element type) { return !is_integer(type); }
constexpr int64_t dot_tile_width(Element type, int64_t remaining) {
  return is_complex(type) ? 1 : remaining == 4 ? 2 : std::min<int64_t>(remaining, 3);
}

struct DotTilePlan {
  Dim rows, columns = {1, {}};
  std::vector<Dim> outer;
  int64_t terms, row_blocks, ahead = 0;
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
  const int64_t terms = ranges::find_if(step.dims, &Dim::is_summed)->size,
                lanes = machine.geometry().lanes(type);
  double strip = 0;
  for (int64_t rest = columns, width; rest > 0; rest -= width) {
    width = dot_tile_width(type, rest);
    const double load =
        is_complex(type) ? cost::kLoad : cost::vector_term(machine.geometry(), type, cost::kLoad);
    const double term =
        std::max({kDotRows * (is_complex(type) ? 2 : width) * cost::multiply_add(machine.geometry(), type),
                  (kDotRows + width) * load, 4.0});
    strip += ceil_div(terms, lanes) * term + cost::kDotTile + kDotRows * width * cost::kDotOutput;
  }
  // Each further tile reads the strip and its own columns again.
  if (columns > dot_tile_width(type, columns) &&
      (kDotRows + columns) * terms * bytes_of(type) > machine.caches.l1)
    strip += ceil_div(columns, dot_tile_width(type, columns)) * kDotRows * ceil_div(terms, lanes) * 2 *
             cost::kReload;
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
  if (step.exceeds(kLeft, plan.columns.size > 3 ? machine.caches.l2 : machine.caches.l3 / 2)) {
    const int64_t strips = ceil_div(kBytesAhead, kDotRows * plan.terms * bytes_of(step.element[kLeft]));
    plan.ahead = strips * kDotRows * plan.rows.stride[kLeft];
  }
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
