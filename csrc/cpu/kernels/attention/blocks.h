// Arithmetic on blocks of scratch memory, whose rows are whole vectors.

template <class Real>
struct Block {
  Real* first;
  int64_t pitch;

  FE_INLINE Real* row(int64_t index) const { return first + index * pitch; }
  FE_INLINE Block from(int64_t index, int64_t column = 0) const { return {row(index) + column, pitch}; }
};

template <class Real>
constexpr Real kHidden = -std::numeric_limits<Real>::infinity();

// An odd number of lines between rows spreads them over the cache's sets.
template <class Real>
constexpr int64_t pitch_for(int64_t length) {
  constexpr int64_t kLine = kLineBytes / sizeof(Real);
  return (ceil_div(length, kLine) | 1) * kLine;
}

// result = left x right, or with `adds` that plus the old result.
template <class Real>
struct BlockProduct {
  Block<Real> left, right, result;
  int64_t rows, terms, vectors;
  bool adds = false;
  const Real* factors = nullptr;  // for each column of the old result
};

template <class Real, bool IsLeftTransposed, bool InPairs>
class BlockMultiplier {
  using V = Vector<Real>;
  static constexpr int kLanes = kWidth<Real>;

 public:
  static void run(BlockProduct<Real> rest) {
    while (rest.vectors > 0) {
      const int64_t vectors = even_piece(rest.vectors, kGeometry.tile_vectors);
      with_vectors<kGeometry.tile_vectors>(rest, vectors);
      rest.vectors -= vectors;
      rest.right.first += vectors * kLanes;
      rest.result.first += vectors * kLanes;
      if (rest.factors) rest.factors += vectors * kLanes;
    }
  }

 private:
  template <int Vectors>
  static FE_INLINE void with_vectors(const BlockProduct<Real>& product, int64_t vectors) {
    if constexpr (Vectors > 1) {
      if (vectors < Vectors) return with_vectors<Vectors - 1>(product, vectors);
    }
    strips<kGeometry.tile_rows, Vectors>(product, 0);
  }

  // As many strips of this height as fit, and then lower ones.
  template <int Rows, int Vectors>
  static __attribute__((noinline)) void strips(const BlockProduct<Real>& given, int64_t row) {
    const BlockProduct<Real> product = given;
    for (; row + Rows <= product.rows; row += Rows) tile<Rows, Vectors>(product, row);
    if constexpr (Rows > 1) {
      if (row < product.rows) strips<std::bit_floor(unsigned(Rows - 1)), Vectors>(given, row);
    }
  }

  template <int Rows, int Vectors>
  static FE_INLINE void tile(const BlockProduct<Real>& product, int64_t first_row) {
    const int64_t row_step = IsLeftTransposed ? 1 : product.left.pitch,
                  term_step = IsLeftTransposed ? product.left.pitch : 1;
    const Real *left = product.left.first + first_row * row_step, *right = product.right.first;
    TileSums<V, Rows, Vectors> sums = {};
    for (int64_t term = product.terms; term > 0; --term, left += term_step, right += product.right.pitch) {
      sums.add_term([&](int v) FE_INLINE_LAMBDA { return read<V>(right + v * kLanes); },
                    [&](int row) FE_INLINE_LAMBDA { return read<Real>(left + row * row_step); },
                    [](V a, V b, V sum) FE_INLINE_LAMBDA {
                      if constexpr (InPairs)
                        return add_bfloat16_pairs(sum, a, b);
                      else
                        return sum + a * b;
                    });
    }
    const auto store = [&](const auto& total) FE_INLINE_LAMBDA {
      Real* to = product.result.row(first_row);
      FE_UNROLL
      for (int row = 0; row < Rows; ++row, to += product.result.pitch) {
        FE_UNROLL
        for (int v = 0; v < Vectors; ++v) write(to + v * kLanes, total(sums.sum[row][v], to + v * kLanes, v));
      }
    };
    if (!product.adds) return store([](V sum, const Real*, int) FE_INLINE_LAMBDA { return sum; });
    V factors[Vectors];
    FE_UNROLL
    for (int v = 0; v < Vectors; ++v)
      factors[v] = product.factors ? read<V>(product.factors + v * kLanes) : V{} + 1;
    store([&](V sum, const Real* old, int v) FE_INLINE_LAMBDA { return sum + read<V>(old) * factors[v]; });
  }
};

// In pairs, each number of the two factors is a word with two terms.
template <bool IsLeftTransposed, class Real>
FE_INLINE void multiply(BlockProduct<Real> product, bool in_pairs = false) {
  if constexpr (kHasWideVectors && std::is_same_v<Real, float>) {
    if (in_pairs) {
      product.terms = ceil_div(product.terms, 2);
      return BlockMultiplier<Real, IsLeftTransposed, true>::run(product);
    }
  }
  BlockMultiplier<Real, IsLeftTransposed, false>::run(product);
}

// Both sizes are rounded up to whole vectors.
template <class Real>
void transpose_block(Block<Real> from, int64_t rows, int64_t columns, Block<Real> to) {
  constexpr int kLanes = kWidth<Real>;
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Vector<Real> square[kLanes];
      FE_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = read<Vector<Real>>(from.row(row + i) + column);
      transpose<1>(square);
      FE_UNROLL
      for (int i = 0; i < kLanes; ++i) write(to.row(column + i) + row, square[i]);
    }
  }
}

// Both rounded to bfloat16.
template <class V>
FE_INLINE V as_pair(V first, V second) {
  return bits<V>((bits<Words>(first) + 0x8000) >> 16 | ((bits<Words>(second) + 0x8000) & 0xffff0000));
}

// Rows 2n and 2n + 1 become row n.
template <class Real>
void pair_rows(Block<Real> block, int64_t rows, int64_t columns) {
  using V = Vector<Real>;
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t column = 0; column < columns; column += kWidth<Real>) {
      const V second = row + 1 < rows ? read<V>(block.row(row + 1) + column) : V{};
      write(block.row(row / 2) + column, as_pair(read<V>(block.row(row) + column), second));
    }
  }
}

// Columns 2n and 2n + 1 become column n. The numbers came from bfloat16.
template <class Real>
void pair_columns(Block<Real> from, int64_t rows, int64_t columns, Block<Real> to) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kWidth<Real>)
      store_low_bits(reinterpret_cast<uint16_t*>(to.row(row)) + column,
                     read<Vector<int32_t>>(from.row(row) + column) >> 16);
  }
}

template <class Real>
bool is_finite(Block<Real> block, int64_t rows, int64_t columns) {
  using V = Vector<Real>;
  decltype(V{} == V{}) are_finite = V{} == V{};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kWidth<Real>) {
      const V x = read<V>(block.row(row) + column);
      are_finite &= x - x == 0;
    }
  }
  return all_lanes(are_finite);
}

// e^(x * unit), for a product that is at most about 0.
template <class V, class Real>
FE_INLINE V weight_of(V x, Real unit) {
#if FE_X86_BITS == 512
  if constexpr (std::is_same_v<Real, float>) {
    // A fit to 2^fraction, within 1e-7. What would be subnormal is 0.
    const V power = x * (unit * 1.44269504f);
    const V fraction = _mm512_maskz_reduce_ps(0xffff, power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    V series = repeat<V>(0.00186713052f);
    FE_UNROLL
    for (float coefficient : {0.00901702885f, 0.0557999127f, 0.240164444f, 0.693151295f, 1.0f})
      series = series * fraction + coefficient;
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(power, repeat<V>(-125.0f), _CMP_NLT_UQ), series, power);
  }
#endif
  return exponential(x * unit);
}

template <class V>
FE_INLINE V greater_of(V a, V b) {
  return a > b ? a : b;
}
