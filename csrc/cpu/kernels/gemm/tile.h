// The GEMM register tile.

constexpr int kAheadRows = 8;

// How a tile finds the right operand.
enum class Panel {
  Packed,
  InPlace,
  Pairs,       // of terms in each word: see cpu/kernels/gemm/words.h
  FusedPairs,  // the same for integers, with VNNI
  Bytes,       // four unsigned terms in each word, against signed ones on the left
};

// Assembly, since as intrinsics these would need a target that not every AVX-512 processor has.
template <Panel Kind>
FE_INLINE Vector<float> add_pair_products(Vector<float> sum, Vector<float> a, Vector<float> b) {
  return add_bfloat16_pairs(sum, a, b);
}

template <Panel Kind>
FE_INLINE Vector<int32_t> add_pair_products(Vector<int32_t> sum, Vector<int32_t> a, Vector<int32_t> b) {
#if FE_X86_BITS == 512
  if constexpr (Kind == Panel::FusedPairs)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else
    sum += bits<Vector<int32_t>>(_mm512_madd_epi16(bits<__m512i>(a), bits<__m512i>(b)));
#elif FE_X86_BITS == 256
  sum += bits<Vector<int32_t>>(_mm256_madd_epi16(bits<__m256i>(a), bits<__m256i>(b)));
#else
  sum += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
  keep_in_register(sum);  // or GCC adds up the products of several terms first, and runs out of registers
  return sum;
}

FE_INLINE Vector<int32_t> add_byte_products(Vector<int32_t> sum, Vector<int32_t> signed_bytes,
                                            Vector<int32_t> unsigned_bytes) {
#if FE_X86_BITS == 512
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
  for (int bit = 0; bit < 32; bit += 8)
    sum += (signed_bytes << (24 - bit) >> 24) * (unsigned_bytes >> bit & 255);
#endif
  return sum;
}

// Cache lines that a tile fetches for later.
template <class Real>
struct Prefetch {
  const Real* base;
  const int64_t* offsets;  // in elements
  int64_t count;
  bool is_strip;  // the offsets are of kAheadRows rows, which take turns and move along with the terms
};

// A vector to add to each of a tile's sums, unless `first` is null.
template <class Real>
struct TileAddend {
  const Real* first;
  int64_t row_pitch, vector_pitch;

  FE_INLINE Vector<Real> at(int row, int v) const {
    return read<Vector<Real>>(first + row * row_pitch + v * vector_pitch);
  }
};

template <class Real>
struct Tile {
  const Real* left;
  const int64_t* left_rows;   // offsets in elements
  const int64_t* left_terms;  // offsets in reals
  int64_t terms;
  const Real* panel;
  int64_t panel_pitch;     // of a panel in place
  int64_t lines_per_turn;  // of a later block, that it fetches for every two terms
  Real* to;
  const int64_t* to_rows;  // offsets in elements
  int64_t to_columns[kGeometry.tile_vectors];
  Real alpha, beta;  // of the sums, and of what `to` holds, which is not read if that is 0
  TileAddend<Real> addend;
  Prefetch<Real> ahead;
};

template <class Ring, class Real, int Parts, Panel Kind, int Rows, int Vectors>
void multiply_tile(const Tile<Real>& tile) {
  using V = Vector<Real>;
  TileSums<V, Rows, Vectors> sums;
  auto& sum = sums.sum;
  const Real* left[Rows];
  FE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    left[row] = tile.left + tile.left_rows[row] * Parts;
    const Real start = Kind == Panel::Bytes ? left[row][tile.terms] : Ring::template kZero<Real>;
    FE_UNROLL
    for (int v = 0; v < Vectors; ++v) sum[row][v] = repeat<V>(start);
    prefetch_to_write(tile.to + (tile.to_rows[row] + tile.to_columns[Vectors - 1]) * Parts + kWidth<Real> -
                      1);
  }
  const Real* panel = tile.panel;
  const int64_t pitch = Kind == Panel::InPlace ? tile.panel_pitch : kGeometry.tile_vectors * kWidth<Real>;
  const int64_t *term = tile.left_terms, *end = term + tile.terms;
  const auto add_term = [&](int64_t at) FE_INLINE_LAMBDA {
    sums.add_term([&](int v) FE_INLINE_LAMBDA { return read<V>(panel + v * kWidth<Real>); },
                  [&](int row) FE_INLINE_LAMBDA { return left[row][at]; },
                  [](V factor, V right, V total) FE_INLINE_LAMBDA {
                    if constexpr (Kind == Panel::Bytes)
                      return add_byte_products(total, factor, right);
                    else if constexpr (Kind >= Panel::Pairs)
                      return add_pair_products<Kind>(total, factor, right);
                    else
                      return Ring::multiply_add(factor, right, total);
                  });
    panel += pitch;
  };
  // Unrolling is most of the time to compile, so the short tiles of the rarer types go without.
  constexpr bool kUnrolls = Rows == kGeometry.tile_rows || (std::is_floating_point_v<Real> && Ring::kIsPlain);
  if constexpr (kUnrolls) {
    const Prefetch<Real>& ahead = tile.ahead;
    if (Kind == Panel::Packed && ahead.is_strip) {
      for (int64_t turn = 0; turn < ahead.count; term += 2, ++turn) {
        __builtin_prefetch(ahead.base + ahead.offsets[turn & (kAheadRows - 1)] * Parts + term[0]);
        add_term(term[0]);
        add_term(term[1]);
      }
    } else {
      for (int64_t line = 0; line < ahead.count; term += 2) {
        for (const int64_t last = std::min(line + tile.lines_per_turn, ahead.count); line < last; ++line)
          prefetch_to_l2(ahead.base + ahead.offsets[line] * Parts);
        add_term(term[0]);
        add_term(term[1]);
      }
    }
    for (; term + 3 < end; term += 4) {
      add_term(term[0]);
      add_term(term[1]);
      add_term(term[2]);
      add_term(term[3]);
    }
  }
  for (; term != end; ++term) add_term(*term);

  Real* columns[Vectors];
  FE_UNROLL
  for (int v = 0; v < Vectors; ++v) columns[v] = tile.to + tile.to_columns[v] * Parts;
  const int64_t* to_rows = tile.to_rows;
  const Real alpha = tile.alpha, beta = tile.beta;
  if (Ring::kIsPlain && alpha != 1) {
    FE_UNROLL
    for (int n = 0; n < Rows * Vectors; ++n) sum[n / Vectors][n % Vectors] *= alpha;
  }
  if (Ring::kIsPlain && tile.addend.first) {
    const TileAddend<Real> addend = tile.addend;
    FE_UNROLL
    for (int n = 0; n < Rows * Vectors; ++n)
      sum[n / Vectors][n % Vectors] += addend.at(n / Vectors, n % Vectors);
  } else if (beta != 0) {
    FE_UNROLL
    for (int n = 0; n < Rows * Vectors; ++n) {
      V& total = sum[n / Vectors][n % Vectors];
      const V old = read<V>(columns[n % Vectors] + to_rows[n / Vectors] * Parts);
      total = Ring::add(total, Ring::kIsPlain ? old * beta : old);
    }
  }
  FE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const int64_t offset = to_rows[row] * Parts;
    FE_UNROLL
    for (int v = 0; v < Vectors; ++v) write(columns[v] + offset, sum[row][v]);
  }
}

// A tile of every shape up to the full one, for the edges.
template <class Ring, class Real, int Parts, Panel Kind,
          class Shapes = std::make_integer_sequence<int, kGeometry.tile_rows * kGeometry.tile_vectors>>
struct Tiles;
template <class Ring, class Real, int Parts, Panel Kind, int... Shape>
struct Tiles<Ring, Real, Parts, Kind, std::integer_sequence<int, Shape...>> {
  static constexpr int kVectors = kGeometry.tile_vectors;
  static constexpr void (*kByShape[])(const Tile<Real>&) = {
      &multiply_tile<Ring, Real, Parts, Kind, Shape / kVectors + 1, Shape % kVectors + 1>...};

  static FE_INLINE void multiply(const Tile<Real>& tile, int64_t rows, int64_t vectors) {
    kByShape[(rows - 1) * kVectors + vectors - 1](tile);
  }
};
