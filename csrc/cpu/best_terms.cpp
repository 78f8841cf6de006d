#ifdef FE_SET

constexpr int kRowsAtOnce = 4;

// V is a vector of columns, or one number.
template <class Real, class V, class Index>
FE_INLINE void find_in_tile(const BestTerms& product, int64_t matrix, int64_t first_row, int64_t column) {
  const Real* right =
      static_cast<const Real*>(product.right) + matrix * product.terms * product.columns + column;
  const Real* left[kRowsAtOnce];
  int64_t rows[kRowsAtOnce];
  V best[kRowsAtOnce];
  Index found[kRowsAtOnce] = {}, index = {};
  FE_UNROLL
  for (int i = 0; i < kRowsAtOnce; ++i) {
    rows[i] = matrix * product.rows + std::min(first_row + i, product.rows - 1);
    left[i] = static_cast<const Real*>(product.left) + rows[i] * product.terms;
    best[i] = repeat<V>(Real(-INFINITY));
  }
  for (int64_t k = 0; k < product.terms; ++k, index += 1, right += product.columns) {
    const V factor = read<V>(right);
    FE_UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const V term = factor + left[i][k];
      const auto wins = (term > best[i]) | (term != term);
      best[i] = wins ? term : best[i];
      found[i] = wins ? index : found[i];
    }
  }
  FE_UNROLL
  for (int i = 0; i < kRowsAtOnce; ++i) {
    int64_t* to = product.indices + rows[i] * product.columns + column;
    if constexpr (std::is_integral_v<Index>)
      *to = found[i];
    else
      write(to, __builtin_convertvector(found[i], Vector<int64_t, kWidth<Real>>));
  }
}

template <class Real>
void find_in_strips(const BestTerms& product, Range strips) {
  using V = Vector<Real>;
  const int64_t per_matrix = ceil_div(product.rows, kRowsAtOnce);
  const bool in_vectors = product.columns >= kWidth<Real> && product.terms <= INT32_MAX;
  for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
    const int64_t matrix = strip / per_matrix, row = strip % per_matrix * kRowsAtOnce;
    for (int64_t column = 0; column < product.columns; column += in_vectors ? kWidth<Real> : 1) {
      if (in_vectors)
        find_in_tile<Real, V, decltype(V{} < V{})>(product, matrix, row,
                                                   std::min(column, product.columns - kWidth<Real>));
      else
        find_in_tile<Real, Real, int64_t>(product, matrix, row, column);
    }
  }
}

void find(const BestTerms& product, Range strips) {
  product.type == Element::F32 ? find_in_strips<float>(product, strips)
                               : find_in_strips<double>(product, strips);
}

#else
#include "cpu/best_terms.h"

#define FE_LOOPS "cpu/best_terms.cpp"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {

void find_best_terms(const BestTerms& product, const Machine& machine) {
  const int64_t strips = product.batch * ceil_div(product.rows, Portable::kRowsAtOnce);
  const double cycles = double(product.batch) * product.rows * product.terms * product.columns / 4;
  const int workers = std::clamp<double>(cycles / machine.cycles_per_thread, 1, machine.threads);
  share(machine.pool, strips, workers, 8 * workers,
        [&](int64_t, int64_t begin, int64_t end) { FE_FOR_SET(machine.isa, find)(product, {begin, end}); });
}

}  // namespace fasteinsum::cpu
#endif
