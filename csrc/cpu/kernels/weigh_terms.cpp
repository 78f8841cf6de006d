#ifdef FE_SET

template <class Real>
struct Reader {
  using V = Vector<Real>;

  FE_INLINE Reader(const Matrices& matrices, int64_t matrix, int64_t row, int64_t column)
      : stride(matrices.stride),
        at(static_cast<const Real*>(matrices.data) + matrix * stride[0] + row * stride[1] +
           column * stride[2]) {}

  FE_INLINE Real in_column(int64_t column) const { return at[column * stride[2]]; }
  FE_INLINE V in_row(int64_t row, int64_t count) const {
    const Real* const from = at + row * stride[1];
    if (stride[2] == 0) return repeat<V>(*from);
    if (stride[2] == 1 && count == kWidth<Real>) return read<V>(from);
    V lanes = {};
    if (stride[2] == 1 && kHasMasks) return copy_words(&lanes, from, count * sizeof(Real) / 4), lanes;
    for (int64_t lane = 0; lane < count; ++lane) lanes[lane] = from[lane * stride[2]];
    return lanes;
  }

  std::array<int64_t, 3> stride;
  const Real* at;
};

template <class Real, int Last>
void weigh_vector(const WeighedTerms& sum, int64_t matrix, int64_t row, int64_t column) {
  using V = Vector<Real>;
  constexpr int64_t kTermsInARegister = 128;
  const int64_t count = std::min<int64_t>(kWidth<Real>, sum.columns - column);
  const Reader<Real> as(sum.left, matrix, row, 0), us(sum.left_weights, matrix, row, 0);
  const Reader<Real> bs(sum.right, matrix, 0, column), vs(sum.right_weights, matrix, 0, column);
  const V c = Reader<Real>(sum.shift, matrix, row, column).in_row(0, count);
  V total = {};
  for (int64_t first = 0; first < sum.terms; first += kTermsInARegister) {
    V part = {};
    for (int64_t k = first, end = std::min(sum.terms, first + kTermsInARegister); k < end; ++k) {
      const Real a = as.in_column(k);
      const V b = bs.in_row(k, count), weight = vs.in_row(k, count) * us.in_column(k);
      const V exponent = Last == 0 ? (b + c) + a : Last == 1 ? (a + c) + b : (a + b) + c;
      const V term = weight * exponential(exponent > 0 ? V{} : exponent);
      part += weight == 0 ? V{} : term;
    }
    total += part;
  }
  Real* const to = static_cast<Real*>(sum.result) + (matrix * sum.rows + row) * sum.columns + column;
  count == kWidth<Real> ? write(to, total) : copy_words(to, &total, count * sizeof(Real) / 4);
}

// With many terms, the same columns serve one row after another. With few, the result is written in order.
template <class Real>
void weigh_vectors(const WeighedTerms& sum, Range vectors) {
  const auto weigh =
      std::array{weigh_vector<Real, 0>, weigh_vector<Real, 1>, weigh_vector<Real, 2>}[sum.added_last];
  const int64_t in_row = ceil_div(sum.columns, kWidth<Real>), in_matrix = in_row * sum.rows;
  const bool by_rows = sum.terms < 16;
  const int64_t inner_count = by_rows ? in_row : sum.rows;
  for (int64_t vector = vectors.begin; vector < vectors.end;) {
    const int64_t matrix = vector / in_matrix, outer = vector % in_matrix / inner_count;
    for (int64_t inner = vector % inner_count; inner < inner_count && vector < vectors.end; ++inner, ++vector)
      weigh(sum, matrix, by_rows ? outer : inner, (by_rows ? inner : outer) * kWidth<Real>);
  }
}

void weigh(const WeighedTerms& sum, Range vectors) {
  sum.type == Element::F32 ? weigh_vectors<float>(sum, vectors) : weigh_vectors<double>(sum, vectors);
}

#else
#include "cpu/kernels/semiring_terms.h"

#include "cpu/costs.h"

#define FE_LOOPS "cpu/kernels/weigh_terms.cpp"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {

void weigh_terms(const WeighedTerms& sum, const Machine& machine) {
  const int64_t vectors = sum.batch * sum.rows * ceil_div(sum.columns, machine.geometry().lanes(sum.type));
  const double cycles = vectors * (sum.terms + 2) * cost::kExponential;
  const int workers = machine.workers_for(cycles);
  share(machine.pool, vectors, workers, 8 * workers,
        [&](int64_t, int64_t begin, int64_t end) { FE_FOR_SET(machine.isa, weigh)(sum, {begin, end}); });
}

}  // namespace fasteinsum::cpu
#endif
