#ifdef FE_SET

constexpr int kRowsAtOnce = 4;

template <class Real, bool Greatest, int Lanes>
FE_INLINE void find_in_tile(const BestTerms& product, int64_t matrix, int64_t first_row, int64_t column) {
  using V = Vector<Real, Lanes>;
  using Count = std::conditional_t<sizeof(Real) == 4 && (Lanes > 1), int32_t, int64_t>;
  using Index = Vector<Count, Lanes>;
  const Real* right =
      static_cast<const Real*>(product.right) + matrix * product.terms * product.columns + column;
  const Real* left[kRowsAtOnce];
  int64_t rows[kRowsAtOnce];
  V best[kRowsAtOnce];
  Index found[kRowsAtOnce], index = {};
  FE_UNROLL
  for (int i = 0; i < kRowsAtOnce; ++i) {
    rows[i] = matrix * product.rows + std::min(first_row + i, product.rows - 1);
    left[i] = static_cast<const Real*>(product.left) + rows[i] * product.terms;
    best[i] = repeat<V>(Tropical<Greatest>::template kZero<Real>);
    found[i] = repeat<Index>(Count(product.terms));
  }
  for (int64_t k = 0; k < product.terms; ++k, index += 1, right += product.columns) {
    const V factor = read<V>(right);
    FE_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const V term = factor + left[i][k];
      const auto wins = (Greatest ? term > best[i] : term < best[i]) | (term != term);
      best[i] = wins ? term : best[i];
      found[i] = wins ? index : found[i];
    }
  }
  FE_UNROLL
  for (int i = 0; i < kRowsAtOnce; ++i) {
    const int64_t at = rows[i] * product.columns + column;
    write(static_cast<Real*>(product.values) + at, best[i]);
    if constexpr (Lanes == 1)
      product.indices[at] = found[i];
    else
      write(product.indices + at, __builtin_convertvector(found[i], Vector<int64_t, Lanes>));
  }
}

// With the widest vectors that the columns fill.
template <class Real, bool Greatest, int Lanes = kWidth<Real>>
void find_in_strips(const BestTerms& product, Range strips) {
  if constexpr (Lanes > 1) {
    if (product.columns < Lanes || product.terms > INT32_MAX)
      return find_in_strips<Real, Greatest, Lanes / 2>(product, strips);
  }
  const int64_t per_matrix = ceil_div(product.rows, kRowsAtOnce);
  int64_t matrix = strips.begin / per_matrix, row = strips.begin % per_matrix * kRowsAtOnce;
  for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
    for (int64_t column = 0; column < product.columns; column += Lanes)
      find_in_tile<Real, Greatest, Lanes>(product, matrix, row, std::min(column, product.columns - Lanes));
    if ((row += kRowsAtOnce) < product.rows) continue;
    row = 0;
    ++matrix;
  }
}

void find(const BestTerms& product, Range strips) {
  if (product.type == Element::F32)
    return product.is_greatest ? find_in_strips<float, true>(product, strips)
                               : find_in_strips<float, false>(product, strips);
  product.is_greatest ? find_in_strips<double, true>(product, strips)
                      : find_in_strips<double, false>(product, strips);
}

#else
#include "cpu/kernels/semiring_terms.h"

#define FE_LOOPS "cpu/kernels/best_terms.cpp"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {

void find_best_terms(const BestTerms& product, const Machine& machine) {
  const int64_t strips = product.batch * ceil_div(product.rows, Portable::kRowsAtOnce);
  const double cycles = double(product.batch) * product.rows * product.terms * product.columns / 4;
  const int workers = machine.workers_for(cycles);
  share(machine.pool, strips, workers, 8 * workers,
        [&](int64_t, int64_t begin, int64_t end) { FE_FOR_SET(machine.isa, find)(product, {begin, end}); });
}

}  // namespace fasteinsum::cpu
#endif
