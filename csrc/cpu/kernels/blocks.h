// Blocks of one thread's scratch memory, whose rows are whole vectors, and their products. Attention and
// convolution stand on these.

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
  const Real* factors = nullptr;        // for each column of the old result
  const int64_t* right_rows = nullptr;  // offsets in place of its pitch, for a listed product
  const char* ahead =
      nullptr;  // for Extra::Fetching: each term of each strip moves on from here by some bytes
  int64_t bytes_ahead = 0;
};

// A listed product also fetches the left operand's next strip.
enum class Extra { None, InPairs, ListedRight, ListedPairs, Fetching };

template <class Real, bool IsLeftTransposed, Extra With = Extra::None>
class BlockMultiplier {
  using V = Vector<Real>;
  static constexpr int kLanes = kWidth<Real>;
  static constexpr bool kInPairs = With == Extra::InPairs || With == Extra::ListedPairs;
  static constexpr bool kIsListed = With == Extra::ListedRight || With == Extra::ListedPairs;
  static constexpr int kFlatVectors = 8;  // for a single row, so that its sums do not wait for each other

 public:
  static void run(BlockProduct<Real> rest) {
    while (rest.vectors > 0) {
      const bool is_flat = kIsListed && rest.rows == 1 && rest.vectors >= kFlatVectors;
      const int64_t vectors = is_flat ? kFlatVectors : even_piece(rest.vectors, kGeometry.tile_vectors);
      if constexpr (kIsListed) {
        if (is_flat) strips<1, kFlatVectors>(rest, 0);
      }
      if (!is_flat) with_vectors<kGeometry.tile_vectors>(rest, vectors);
      rest.vectors -= vectors;
      rest.bytes_ahead = 0;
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
    const char* ahead = product.ahead + first_row / Rows * product.terms * product.bytes_ahead;
    TileSums<V, Rows, Vectors> sums = {};
    for (int64_t term = product.terms; term > 0; --term, left += term_step, right += product.right.pitch) {
      if constexpr (kIsListed) right = product.right.first + product.right_rows[product.terms - term];
      // The next strip has at most 8 rows, and each term fetches from another of them.
      if constexpr (kIsListed && Rows == kGeometry.tile_rows)
        prefetch_to_l2(left + (Rows + term % 8) * row_step);
      if constexpr (With == Extra::Fetching) prefetch_to_l2(ahead += product.bytes_ahead);
      sums.add_term([&](int v) FE_INLINE_LAMBDA { return read<V>(right + v * kLanes); },
                    [&](int row) FE_INLINE_LAMBDA { return read<Real>(left + row * row_step); },
                    [](V a, V b, V sum) FE_INLINE_LAMBDA {
                      if constexpr (kInPairs)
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
      return BlockMultiplier<Real, IsLeftTransposed, Extra::InPairs>::run(product);
    }
  }
  BlockMultiplier<Real, IsLeftTransposed>::run(product);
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

// A number of a tensor as the loops compute with it. A bool is a bias of 0 or minus infinity.
template <Element Type, class Real>
struct Converted {
  using E = Elements<Type>;
  using Stored = typename E::Stored;
  using V = Vector<Real>;

  static FE_INLINE Real one(Stored x) {
    if constexpr (Type == Element::Bool)
      return x ? 0 : kHidden<Real>;
    else
      return E::widen(x);
  }
  static FE_INLINE V vector(const Stored* from) {
    if constexpr (sizeof(typename E::Real) != sizeof(Real)) {
      V v = {};
      for (int lane = 0; lane < kWidth<Real>; ++lane) v[lane] = one(from[lane]);
      return v;
    } else if constexpr (Type == Element::Bool) {
      return load_widened(from) != 0 ? V{} : repeat<V>(kHidden<Real>);
    } else {
      return Format<Type>::load(from);
    }
  }
};

// Cuts up a thread's scratch memory. Without any, it only counts the bytes.
template <class Real>
class Carver {
 public:
  explicit Carver(char* scratch) : scratch_(scratch) {}

  template <class T = Real>
  T* take(int64_t count) {
    const int64_t at = std::exchange(taken_, taken_ + round_up(count * sizeof(T), kLineBytes));
    return scratch_ ? reinterpret_cast<T*>(scratch_ + at) : nullptr;
  }
  Block<Real> take_block(int64_t rows, int64_t columns) {
    return {take(rows * pitch_for<Real>(columns)), pitch_for<Real>(columns)};
  }
  int64_t taken_bytes() const { return taken_; }

 private:
  char* scratch_;
  int64_t taken_ = 0;
};
