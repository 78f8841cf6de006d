// A few rows times a large matrix whose columns are contiguous, as in decoding. That is bound by memory, so
// the matrix is read once, where it lies, and in its own order: some of its rows at a time, from end to end.
// The totals wait in L1 meanwhile.
#ifdef FE_SET  // the loops

template <Element Type>
class FewRows {
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;
  using V = typename E::V;
  static constexpr int kParts = E::kParts, kLanes = E::kLanes, kTileRows = kGeometry.tile_rows / kParts;

 public:
  static void run(const FewRowsPlan& plan, const Job& job) {
    if constexpr (!is_integer(Type)) {
      for (int64_t block = job.blocks.begin; block < job.blocks.end && !job.should_stop(); ++block)
        run_block(plan, job, block);
    }
  }

 private:
  // One trip along some rows of the matrix.
  struct Sweep {
    const Item* matrix;
    int64_t pitch, terms, width;
    int64_t lead;         // the columns before the first aligned vector
    int64_t ahead;        // to the rows that are fetched meanwhile
    const Real* factors;  // for each row, kTermsAtOnce of them
    Real* totals;
    int64_t totals_pitch;
  };

  static void run_block(const FewRowsPlan& plan, const Job& job, int64_t block) {
    const Dim &rows = plan.rows, &columns = plan.columns, &sum = plan.sum;
    const Offsets origin = Odometer(plan.outer, block / plan.column_blocks).offset;
    const int64_t first = block % plan.column_blocks * plan.width,
                  width = block % plan.column_blocks == plan.column_blocks - 1 ? columns.size - first
                                                                               : plan.width;
    const Item* const left = static_cast<const Item*>(job.left) + origin[kLeft];
    const Item* const right = static_cast<const Item*>(job.right) + origin[kRight] + first;
    Real* const totals = reinterpret_cast<Real*>(job.scratch);
    const int64_t pitch = plan.totals_pitch * kParts, end = std::min(sum.size, job.pieces.end * kTermsAtOnce);
    const int64_t lead = plan.aligns ? -reinterpret_cast<uintptr_t>(right) / sizeof(Item) % kLanes : 0;
    std::fill_n(totals, rows.size * pitch, Real(0));

    Real factors[kMostRows * kTermsAtOnce * kParts];
    for (int64_t term = job.pieces.begin * kTermsAtOnce; term < end; term += kTermsAtOnce) {
      const int64_t terms = std::min(kTermsAtOnce, end - term);
      for (int64_t row = 0; row < rows.size; ++row) {
        for (int64_t i = 0; i < terms; ++i)
          write(factors + (row * kTermsAtOnce + i) * kParts,
                E::load_one(left + row * rows.stride[kLeft] + (term + i) * sum.stride[kLeft]));
      }
      for (int64_t row = 0; row < rows.size; row += kTileRows) {
        const Sweep sweep = {right + term * sum.stride[kRight],
                             sum.stride[kRight],
                             terms,
                             width,
                             lead,
                             row == 0 ? plan.ahead : 0,
                             factors + row * kTermsAtOnce * kParts,
                             totals + row * pitch,
                             pitch};
        sweep_with<kTileRows>(sweep, rows.size - row);
      }
    }
    store_totals(plan, job, origin[kResult] + first * columns.stride[kResult], width, lead);
  }

  template <int Rows>
  static void sweep_with(const Sweep& sweep, int64_t rows) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return sweep_with<Rows - 1>(sweep, rows);
    }
    constexpr int kVectors = Rows * kParts <= kGeometry.tile_rows / 3 ? 4 : 2;
    const Sweep own = sweep;
    // The first and the last vector overlap their neighbours in the matrix, but have totals of their own.
    if (own.lead > 0) add_tile<Rows, 1>(own, 0, 0);
    int64_t column = own.lead;
    for (; column + kVectors * kLanes <= own.width; column += kVectors * kLanes)
      add_tile<Rows, kVectors>(own, column, column - own.lead + kLanes);
    for (; column < own.width; column += kLanes)
      add_tile<Rows, 1>(own, std::min(column, own.width - kLanes), column - own.lead + kLanes);
  }

  template <int Rows, int Vectors>
  static FE_INLINE void add_tile(const Sweep& sweep, int64_t column, int64_t place) {
    TileSums<V, Rows * kParts, Vectors> sums = {};
    const Item* from = sweep.matrix + column;
    for (int64_t term = 0; term < sweep.terms; ++term, from += sweep.pitch) {
      sums.add_term(
          [&](int v) FE_INLINE_LAMBDA {
            if (sweep.ahead != 0 && v * kLanes * sizeof(Item) % kLineBytes == 0)
              prefetch_to_l2(from + v * kLanes + sweep.ahead);
            return E::load(from + v * kLanes);
          },
          [&](int row) FE_INLINE_LAMBDA {
            return sweep.factors[(row / kParts * kTermsAtOnce + term) * kParts + row % kParts];
          },
          [](V a, V b, V sum) FE_INLINE_LAMBDA { return sum + a * b; });
    }
    FE_UNROLL
    for (int n = 0; n < Rows * Vectors; ++n) {
      Real* const total =
          sweep.totals + n / Vectors * sweep.totals_pitch + (place + n % Vectors * kLanes) * kParts;
      write(total, read<V>(total) + sums.template total<kParts>(n / Vectors, n % Vectors));
    }
  }

  static void store_totals(const FewRowsPlan& plan, const Job& job, int64_t origin, int64_t width,
                           int64_t lead) {
    const Store<Type> store(job);
    const int64_t stride = plan.columns.stride[kResult];
    int64_t offsets[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = lane * stride;
    for (int64_t row = 0; row < plan.rows.size; ++row) {
      const Real* const first = reinterpret_cast<Real*>(job.scratch) + row * plan.totals_pitch * kParts;
      if (lead > 0) store.elements(first, lead, {origin + row * plan.rows.stride[kResult], offsets});
      for (int64_t column = lead; column < width; column += kLanes) {
        const int64_t count = std::min<int64_t>(kLanes, width - column),
                      at = origin + row * plan.rows.stride[kResult] + column * stride;
        const Real* totals = first + (column - lead + 2 * kLanes - count) * kParts;
        if (stride == 1 && count == kLanes)
          store.vectors(totals, 0, 1, {at, kInOrder});
        else
          store.elements(totals, count, {at, offsets});
      }
    }
  }
};

void run_few_rows(const FewRowsPlan& plan, const Job& job) {
  with_element<FewRows>(job.types.element[kLeft], plan, job);
}

#else  // the plan
#include <vector>

#include "cpu/costs.h"
#include "cpu/kernel.h"

namespace fasteinsum::cpu {
namespace {

// Measured on Zen 5.
constexpr int64_t kTermsAtOnce = 8, kMostRows = 16;
constexpr double kTotal = 3;  // cycles to clear a vector of them and to read it back
constexpr int64_t kBytesAhead = 16 << 10;
constexpr int64_t kLeastSharedTerms = 128;  // for each thread
// Along shorter rows of the matrix, the other kernels keep their totals in registers, and are faster.
constexpr int64_t kLeastRunBytes = 512;
constexpr int64_t kLeastAlignedVectors = 16;         // in a row, beside which one more is little
constexpr int64_t kMostTerms = 1024 * kTermsAtOnce;  // more would round worse than BLAS

struct FewRowsPlan {
  Dim rows = {1, {}}, columns = {1, {}}, sum;
  std::vector<Dim> outer;
  int64_t width, column_blocks, totals_pitch, ahead = 0;
  bool aligns;  // its loads, which all rows of the matrix then allow
};

}  // namespace
}  // namespace fasteinsum::cpu

#define FE_LOOPS "cpu/kernels/few_rows.cpp"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {
namespace {

Side side_of_matrix(const Step& step) { return step.bytes(kLeft) > step.bytes(kRight) ? kLeft : kRight; }

// With the matrix on the right.
FewRowsPlan find_roles(const Step& step) {
  FewRowsPlan plan = {};
  const Side matrix = side_of_matrix(step);
  for (Dim dim : step.dims) {
    if (matrix == kLeft) std::swap(dim.stride[kLeft], dim.stride[kRight]);
    if (dim.is_summed())
      plan.sum = dim;
    else if (dim.is_column() && dim.stride[kRight] == 1 && plan.columns.size == 1)
      plan.columns = dim;
    else if (dim.is_row() && dim.size <= kMostRows && plan.rows.size == 1)
      plan.rows = dim;
    else
      plan.outer.push_back(dim);
  }
  return plan;
}

bool applies(const Step& step, const Census& census, const Machine& machine, Variant) {
  const Element type = step.element[kLeft];
  if (step.unary || census.summed != 1 || is_integer(type) || step.semiring != Semiring::Plain ||
      step.conjugated[kLeft] || step.conjugated[kRight])
    return false;
  const FewRowsPlan plan = find_roles(step);
  return plan.columns.size >= machine.geometry().lanes(type) && plan.sum.size <= kMostTerms &&
         ranges::none_of(plan.outer, &Dim::is_row);
}

bool suits(const Step& step, const Machine&) {
  return find_roles(step).columns.size * bytes_of(step.element[kLeft]) >= kLeastRunBytes;
}

double price(const Step& step, const Machine& machine, Variant) {
  const FewRowsPlan plan = find_roles(step);
  const Geometry& geometry = machine.geometry();
  const Element type = step.element[kLeft];
  const int64_t real_rows = plan.rows.size * (is_complex(type) ? 2 : 1),
                vectors = ceil_div(plan.columns.size, geometry.lanes(type));
  const double term = std::max(real_rows * cost::multiply_add(geometry, type),
                               ceil_div(real_rows, geometry.tile_rows) * cost::kLoad);
  const double sweep = plan.rows.size * (2 * vectors * cost::kLoad + kTermsAtOnce);
  const bool jumps = plan.columns.distance(kResult) * bytes_of(type) >= kLineBytes &&
                     step.exceeds(kResult, machine.caches.l2);
  const double jumping = jumps ? cost::kJump + kLineBytes * cost::kCachedByte : 0;  // to another cache line
  const double storing = plan.columns.stride[kResult] == 1 ? vectors * cost::kLaneOutput
                                                           : plan.columns.size * (cost::kScatter + jumping);
  return volume(plan.outer) *
         (plan.sum.size * vectors * term + ceil_div(plan.sum.size, kTermsAtOnce) * sweep +
          plan.rows.size * (vectors * kTotal + storing) + cost::kGemmCall);
}

std::unique_ptr<Kernel> plan(Step& step, const Machine& machine, Variant) {
  auto kernel = std::make_unique<PlannedKernel<FewRowsPlan> >();
  FewRowsPlan& plan = kernel->plan = find_roles(step);
  if ((kernel->swapped = side_of_matrix(step) == kLeft)) step.swap_operands();
  const Element type = step.element[kLeft];
  const int64_t lanes = machine.geometry().lanes(type), total_bytes = bytes_of(accumulator_of(type));
  const int64_t widest = std::max(machine.caches.l1 / 2 / (plan.rows.size * total_bytes), 2 * lanes);
  // Equally many blocks for each thread, unless the sum is long enough to be shared instead.
  int64_t blocks = ceil_div(plan.columns.size, widest);
  if (plan.sum.size < kLeastSharedTerms * machine.threads) blocks = round_up(blocks, machine.threads);
  plan.width = even_piece(plan.columns.size, ceil_div(plan.columns.size, blocks), 2 * lanes);
  plan.column_blocks = (plan.columns.size - lanes) / plan.width + 1;  // the last takes what is under a vector
  plan.totals_pitch = round_up(plan.width, 2 * lanes) + 3 * lanes;
  plan.aligns = plan.sum.stride[kRight] % lanes == 0 && plan.width >= kLeastAlignedVectors * lanes;
  // From the last cache, the hardware keeps up with a loop that has little to compute.
  if (step.exceeds(kRight,
                   plan.rows.size > 2 || is_half(type) ? machine.caches.l2 / 2 : machine.caches.l3 / 2))
    plan.ahead =
        round_up(ceil_div(kBytesAhead, plan.width * bytes_of(type)), kTermsAtOnce) * plan.sum.stride[kRight];
  kernel->name = "few rows";
  kernel->loops = FE_FOR_SET(machine.isa, run_few_rows);
  kernel->blocks = plan.column_blocks * volume(plan.outer);
  kernel->pieces = ceil_div(plan.sum.size, kTermsAtOnce);
  kernel->scratch_bytes = plan.rows.size * plan.totals_pitch * total_bytes;
  return kernel;
}

}  // namespace

extern const Family kFewRows = {
    .applies = applies, .price = price, .plan = plan, .floor = {cost::kGemmCall}, .suits = suits};

}  // namespace fasteinsum::cpu
#endif
