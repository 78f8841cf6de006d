// Stacks of matrices that fit in L1. GEMM would spend its time on packing them and on aiming its tiles. Here
// a tile reads the operands where they lie, and runs through a group of matrices before the next tile does.
#ifdef FE_SET  // the loops

template <Element Type>
class SmallMatrices {
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;
  using V = typename E::V;
  static constexpr int kParts = E::kParts, kLanes = E::kLanes, kTileRows = kGeometry.tile_rows / kParts;

 public:
  static void run(const SmallPlan& plan, const Job& job) {
    if constexpr (has_small_matrices(Type)) {
      for (int64_t block = job.blocks.begin; block < job.blocks.end && !job.should_stop(); ++block)
        run_group(plan, job, block);
    }
  }

 private:
  // The same tile of each matrix in a group.
  struct Tiles {
    const Item *left, *right;
    Item* result;
    Dim batch, rows, sum;
    int64_t last_column;  // where the last vector starts
    int width;            // of a row that is shorter than a vector
    const Item* addend = nullptr;
  };

  static void run_group(const SmallPlan& plan, const Job& job, int64_t block) {
    Offsets origin = Odometer(plan.outer, block / plan.groups).offset;
    const int64_t first = block % plan.groups * plan.group, columns = plan.columns.size;
    for (Side side : kSides) origin[side] += first * plan.batch.stride[side];
    Tiles whole = {
        static_cast<const Item*>(job.left) + origin[kLeft],
        static_cast<const Item*>(job.right) + origin[kRight],
        static_cast<Item*>(job.result) + origin[kResult],
        {std::min(plan.group, plan.batch.size - first), plan.batch.stride, plan.batch.addend_stride},
        plan.rows,
        plan.sum,
        0,
        int(columns)};
    if (job.addend) {
      whole.addend = static_cast<const Item*>(job.addend) +
                     offset_in_addend(plan.outer, block / plan.groups) + first * plan.batch.addend_stride;
    }
    const char* ahead[] = {reinterpret_cast<const char*>(whole.left) + plan.ahead[kLeft],
                           reinterpret_cast<const char*>(whole.right) + plan.ahead[kRight],
                           reinterpret_cast<const char*>(whole.result) + plan.ahead[kResult]};
    if (plan.columns.stride[kRight] != 1)
      pack_right(whole, plan.columns, reinterpret_cast<Item*>(job.scratch));

    for (int64_t column = 0; column < columns; column += plan.tile_vectors * kLanes) {
      // The last vector moves back, and computes some columns again.
      const int64_t end = std::min(columns, column + plan.tile_vectors * kLanes),
                    start = std::min(column, std::max<int64_t>(end - kLanes, 0));
      for (int64_t row = 0; row < plan.rows.size; row += plan.tile_rows) {
        for (Side side : kSides) {
          for (int64_t line = 0; line < plan.lines_for_tile[side]; ++line, ahead[side] += kLineBytes)
            prefetch_to_l2(ahead[side]);
        }
        Tiles tiles = whole;
        tiles.left += row * plan.rows.stride[kLeft];
        tiles.right += start;
        tiles.result += row * plan.rows.stride[kResult] + start;
        if (tiles.addend) tiles.addend += row * plan.rows.addend_stride + start;
        tiles.last_column = std::max<int64_t>(end - kLanes - start, 0);
        multiply_with<kTileRows>(tiles, std::min(plan.tile_rows, plan.rows.size - row), end - start);
      }
    }
  }

  static void pack_right(Tiles& tiles, const Dim& columns, Item* const packed) {
    const int64_t terms = tiles.sum.size, width = columns.size, along = columns.stride[kRight];
    const int64_t matrices = tiles.batch.in(kRight) ? tiles.batch.size : 1;
    Item* to = packed;
    for (int64_t matrix = 0; matrix < matrices; ++matrix) {
      for (int64_t term = 0; term < terms; ++term, to += width) {
        const Item* from =
            tiles.right + matrix * tiles.batch.stride[kRight] + term * tiles.sum.stride[kRight];
        _Pragma("GCC unroll 4") for (int64_t column = 0; column < width; ++column) to[column] =
            from[column * along];
      }
    }
    tiles.right = packed;
    tiles.sum.stride[kRight] = width;
    if (matrices > 1) tiles.batch.stride[kRight] = terms * width;
  }

  template <int Rows>
  static void multiply_with(const Tiles& tiles, int64_t rows, int64_t columns) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return multiply_with<Rows - 1>(tiles, rows, columns);
    }
    if (columns < kLanes) return multiply<Rows, 1, true>(tiles);
    if (columns == kLanes) return multiply<Rows, 1, false>(tiles);
    if (columns <= 2 * kLanes) return multiply<Rows, 2, false>(tiles);
    if constexpr (most_vectors(kGeometry) > 2) {
      if (columns <= 3 * kLanes) return multiply<Rows, 3, false>(tiles);
      if constexpr (Rows * kParts <= most_rows(kGeometry, 4)) multiply<Rows, 4, false>(tiles);
    }
  }

  template <int Rows, int Vectors, bool IsNarrow>
  static __attribute__((noinline)) void multiply(const Tiles& given) {
    const Tiles tiles = given;
    const FirstWords row_of(IsNarrow ? tiles.width * sizeof(Item) / 4 : 0);
    const auto column = [&](int v) { return v == Vectors - 1 ? tiles.last_column : v * kLanes; };
    const auto load = [&](const Item* row, int v) FE_INLINE_LAMBDA {
      return IsNarrow ? row_of.template read<V>(row) : E::load(row + column(v));
    };
    for (int64_t matrix = 0; matrix < tiles.batch.size; ++matrix) {
      const Item* left = tiles.left + matrix * tiles.batch.stride[kLeft];
      const Item* right = tiles.right + matrix * tiles.batch.stride[kRight];
      TileSums<V, Rows * kParts, Vectors> sums = {};
      for (int64_t term = tiles.sum.size; term > 0; --term) {
        sums.add_term(
            [&](int v) FE_INLINE_LAMBDA { return load(right, v); },
            [&](int row)
                FE_INLINE_LAMBDA { return left[row / kParts * tiles.rows.stride[kLeft]].part[row % kParts]; },
            [&](V a, V b, V sum)
                FE_INLINE_LAMBDA { return IsNarrow ? row_of.multiply_add(a, b, sum) : sum + a * b; });
        left += tiles.sum.stride[kLeft];
        right += tiles.sum.stride[kRight];
      }
      Item* const result = tiles.result + matrix * tiles.batch.stride[kResult];
      const auto store = [&](const auto& with_addend) FE_INLINE_LAMBDA {
        FE_UNROLL
        for (int n = 0; n < Rows * Vectors; ++n) {
          const int row = n / Vectors, v = n % Vectors;
          const V total = with_addend(sums.template total<kParts>(row, v), row, v);
          Item* const to = result + row * tiles.rows.stride[kResult];
          IsNarrow ? row_of.write(to, total) : E::store(to + column(v), total);
        }
      };
      if (!tiles.addend) {
        store([](V total, int, int) FE_INLINE_LAMBDA { return total; });
        continue;
      }
      const Item* const addend = tiles.addend + matrix * tiles.batch.addend_stride;
      store([&](V total, int row, int v)
                FE_INLINE_LAMBDA { return total + load(addend + row * tiles.rows.addend_stride, v); });
    }
  }
};

void run_small_matrices(const SmallPlan& plan, const Job& job) {
  with_element<SmallMatrices>(job.types.element[kLeft], plan, job);
}

#else  // the plan
#include <vector>

#include "cpu/costs.h"
#include "cpu/kernel.h"

namespace fasteinsum::cpu {
namespace {

// Measured on Zen 5.
constexpr double kSmallTile = 6, kSmallStore = 1.5, kSmallGroup = 60, kPackedElement = 1;
constexpr int64_t kSmallBytesAhead = 4 << 10;
constexpr int64_t kMostSmallTerms = 512;  // more would round worse than BLAS

constexpr bool has_small_matrices(Element type) { return accumulator_of(type) == type; }

// Of a tile in registers.
constexpr int64_t most_vectors(const Geometry& geometry) { return geometry.tile_vectors > 2 ? 4 : 2; }
constexpr int64_t most_rows(const Geometry& geometry, int64_t vectors) {
  return std::min<int64_t>(geometry.tile_rows, geometry.tile_rows * geometry.tile_vectors / vectors);
}

struct SmallPlan {
  Dim rows = {1, {}}, columns = {1, {}}, sum, batch = {1, {}};
  std::vector<Dim> outer;
  int64_t tile_rows, tile_vectors, tiles, group, groups;
  Offsets ahead = {}, lines_for_tile = {};  // of a later group, which each tile fetches before it runs
};

}  // namespace
}  // namespace fasteinsum::cpu

#define FE_LOOPS "cpu/kernels/small_matrices.cpp"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {
namespace {

bool is_along_result(const Dim& dim) { return dim.stride[kResult] == 1; }
bool runs_along_left(const Step& step) { return ranges::find_if(step.dims, is_along_result)->is_row(); }

// With the columns along the result.
SmallPlan find_roles(Step step, const Machine& machine) {
  if (runs_along_left(step)) step.swap_operands();
  sort_by(step.dims, kResult);
  SmallPlan plan;
  for (const Dim& dim : step.dims) {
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
  const Element type = step.element[kLeft];
  const Geometry& geometry = machine.geometry();
  const int64_t elements =
      (plan.rows.size + plan.columns.size) * plan.sum.size + plan.rows.size * plan.columns.size;
  plan.tile_vectors = even_piece(ceil_div(plan.columns.size, geometry.lanes(type)), most_vectors(geometry));
  plan.tile_rows =
      even_piece(plan.rows.size, most_rows(geometry, plan.tile_vectors) / (is_complex(type) ? 2 : 1));
  plan.tiles = ceil_div(plan.rows.size, plan.tile_rows) *
               ceil_div(plan.columns.size, plan.tile_vectors * geometry.lanes(type));
  plan.group = std::clamp<int64_t>(machine.caches.l1 / 8 / (elements * bytes_of(type)), 1, plan.batch.size);
  plan.groups = ceil_div(plan.batch.size, plan.group);
  return plan;
}

bool applies(const Step& step, const Census& census, const Machine& machine, Variant) {
  const Element type = step.element[kLeft];
  const Dim* const along = ranges::find_if(step.dims, is_along_result);
  if (step.unary || census.summed != 1 || along == step.dims.end() || along->is_batch() ||
      !has_small_matrices(type) || step.element[kResult] != type || step.semiring != Semiring::Plain ||
      step.scaled || (step.has_addend && along->addend_stride != 1) || !step.repeats.once() ||
      step.conjugated[kLeft] || step.conjugated[kRight])
    return false;
  const int64_t terms = ranges::find_if(step.dims, &Dim::is_summed)->size;
  return terms <= kMostSmallTerms && terms * along->size * bytes_of(type) <= machine.caches.l1 * 3 / 4 &&
         (along->size >= machine.geometry().lanes(type) || machine.geometry().permutes);
}

// The price counts no waiting for memory, so it holds only for matrices that are small and lie close
// together. And where an operand is shared along the stack, GEMM's larger tiles do better once they can be
// filled.
bool suits(const Step& step, const Machine& machine) {
  constexpr int64_t kMostSpread = 4;
  const SmallPlan plan = find_roles(step, machine);
  const Element type = step.element[kLeft];
  const Dim matrix[] = {plan.rows, plan.columns, plan.sum};
  int64_t elements = 0;
  for (Side side : kSides) {
    int64_t span = 1;
    for (const Dim& dim : matrix) span += (dim.size - 1) * dim.distance(side);
    if (span > kMostSpread * footprint(matrix, side)) return false;
    elements += footprint(matrix, side);
  }
  const bool shares =
      (plan.batch.size > 1 && !plan.batch.is_batch()) || !ranges::all_of(plan.outer, &Dim::is_batch);
  return elements * bytes_of(type) <= 2 * machine.caches.l1 &&
         !(shares && plan.columns.size >= machine.geometry().lanes(type));
}

double price(const Step& step, const Machine& machine, Variant) {
  const SmallPlan plan = find_roles(step, machine);
  const Element type = step.element[kLeft];
  const int64_t vectors = ceil_div(plan.columns.size, machine.geometry().lanes(type));
  const int64_t tiles = plan.tiles;
  const double factors = plan.rows.size * (is_complex(type) ? 2 : 1);
  const double loads =
      factors * ceil_div(vectors, plan.tile_vectors) + vectors * ceil_div(plan.rows.size, plan.tile_rows);
  const double term = std::max(
      {factors * vectors * cost::multiply_add(machine.geometry(), type), loads * cost::kLoad, 2.0 * tiles});
  const double packing =
      plan.columns.stride[kRight] == 1 ? 0 : plan.sum.size * plan.columns.size * kPackedElement;
  const double matrix = plan.sum.size * term + tiles * kSmallTile + factors * vectors * kSmallStore;
  const double group = kSmallGroup + tiles * kSmallTile + packing * (plan.batch.in(kRight) ? plan.group : 1);
  // Threads share whole matrices, so a single large one is for GEMM.
  const double idle = std::max(double(machine.threads) / (plan.groups * volume(plan.outer)), 1.0);
  const double cycles = volume(plan.outer) * (plan.batch.size * matrix + plan.groups * group);
  return cycles * std::clamp(cycles / machine.cycles_per_thread, 1.0, idle);
}

std::unique_ptr<Kernel> plan(Step& step, const Machine& machine, Variant) {
  auto kernel = std::make_unique<PlannedKernel<SmallPlan> >();
  SmallPlan& plan = kernel->plan = find_roles(step, machine);
  if ((kernel->swapped = runs_along_left(step))) step.swap_operands();
  for (Side side : kSides) {
    const int64_t bytes = plan.group * plan.batch.stride[side] * bytes_of(step.element[kLeft]);
    if (bytes <= 0 || bytes * plan.groups > step.bytes(side) * 2 || !step.exceeds(side, machine.caches.l2))
      continue;
    plan.ahead[side] = round_up(kSmallBytesAhead, bytes);
    plan.lines_for_tile[side] = ceil_div(bytes, plan.tiles * kLineBytes);
  }
  kernel->name = "small matrices";
  kernel->loops = FE_FOR_SET(machine.isa, run_small_matrices);
  kernel->blocks = plan.groups * volume(plan.outer);
  if (plan.columns.stride[kRight] != 1) {
    kernel->scratch_bytes = plan.group * plan.sum.size * plan.columns.size * bytes_of(step.element[kLeft]);
    kernel->copied_bytes = step.bytes(kRight);
  }
  return kernel;
}

}  // namespace

extern const Family kSmallMatrices = {
    .applies = applies, .price = price, .plan = plan, .suits = suits, .may_take_addend = true};

}  // namespace fasteinsum::cpu
#endif
