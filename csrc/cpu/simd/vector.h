// Vectors of the instruction set's width, and the shuffles on them.

template <class T, int Count>
struct VectorType {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
template <class T>
struct VectorType<T, 1> {
  using Type = T;
};

template <class T>
constexpr int kWidth = kGeometry.vector_bytes / sizeof(T);
template <class T, int Count = kWidth<T>>
using Vector = typename VectorType<T, Count>::Type;

template <class V>
using LaneOf = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr int kCount = sizeof(V) / sizeof(LaneOf<V>);

template <class V>
FE_INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
FE_INLINE void write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

constexpr bool kHasMasks = FE_X86_BITS == 512;
constexpr bool kHasWideVectors = kGeometry.vector_bytes == kAvx512Geometry.vector_bytes;

// Less than a vector of 32-bit words, which takes one load and one store where there are masks.
FE_INLINE void copy_words(void* to, const void* from, int count) {
#if FE_X86_BITS == 512
  const __mmask16 mask = (1u << count) - 1;
  _mm512_mask_storeu_epi32(to, mask, _mm512_maskz_loadu_epi32(mask, from));
#else
  __builtin_memcpy(to, from, 4 * count);
#endif
}

// The first of as many 16-bit numbers as a vector has words. The others read as 0.
FE_INLINE void read_halves(void* whole, const void* from, int count) {
#if FE_X86_BITS == 512
  write(whole, _mm256_maskz_loadu_epi16((1u << count) - 1, from));
#else
  __builtin_memset(whole, 0, kGeometry.vector_bytes / 2);
  __builtin_memcpy(whole, from, 2 * count);
#endif
}

FE_INLINE void write_halves(void* to, const void* whole, int count) {
#if FE_X86_BITS == 512
  _mm256_mask_storeu_epi16(to, (1u << count) - 1, read<__m256i>(whole));
#else
  __builtin_memcpy(to, whole, 2 * count);
#endif
}

// The first few 32-bit words of a vector. Memory beyond them is not touched, and reads as 0. Nor does an
// infinite factor raise a flag there.
class FirstWords {
 public:
#if FE_X86_BITS == 512
  FE_INLINE explicit FirstWords(int count)
      : mask_((1u << count) - 1), mask_of_pairs_((1u << count / 2) - 1) {}
  template <class V>
  FE_INLINE V read(const void* from) const {
    return __builtin_bit_cast(V, _mm512_maskz_loadu_epi32(mask_, from));
  }
  template <class V>
  FE_INLINE V multiply_add(V a, V b, V sum) const {
    if constexpr (std::is_same_v<V, Vector<float>>)
      return _mm512_mask3_fmadd_ps(a, b, sum, mask_);
    else if constexpr (std::is_same_v<V, Vector<double>>)
      return _mm512_mask3_fmadd_pd(a, b, sum, mask_of_pairs_);
    else
      return sum + a * b;
  }
  template <class V>
  FE_INLINE void write(void* to, V v) const {
    _mm512_mask_storeu_epi32(to, mask_, __builtin_bit_cast(__m512i, v));
  }
  // For at most half a vector. A whole one would mostly cross into another line, and pay for that.
  template <class V>
  FE_INLINE V read_half_vector(const void* from) const {
    return __builtin_bit_cast(V, _mm512_zextsi256_si512(_mm256_maskz_loadu_epi32(mask_, from)));
  }
  template <class V>
  FE_INLINE void write_half_vector(void* to, V v) const {
    _mm256_mask_storeu_epi32(to, mask_, _mm512_castsi512_si256(__builtin_bit_cast(__m512i, v)));
  }

 private:
  __mmask16 mask_;
  __mmask8 mask_of_pairs_;
#else
  FE_INLINE explicit FirstWords(int count) : count_(count) {
    for (int word = 0; word < kWidth<int32_t>; ++word) mask_[word] = -(word < count);
  }
  template <class V>
  FE_INLINE V read(const void* from) const {
#if FE_X86_BITS == 256
    return __builtin_bit_cast(V, _mm256_maskload_epi32(static_cast<const int*>(from), __m256i(mask_)));
#else
    V v = {};
    __builtin_memcpy(&v, from, 4 * count_);
    return v;
#endif
  }
  template <class V>
  FE_INLINE V multiply_add(V a, V b, V sum) const {
    return sum + __builtin_bit_cast(V, __builtin_bit_cast(Vector<int32_t>, a) & mask_) * b;
  }
  template <class V>
  FE_INLINE void write(void* to, V v) const {
#if FE_X86_BITS == 256
    _mm256_maskstore_epi32(static_cast<int*>(to), __m256i(mask_), __builtin_bit_cast(__m256i, v));
#else
    __builtin_memcpy(to, &v, 4 * count_);
#endif
  }

 private:
  [[maybe_unused]] int count_;
  Vector<int32_t> mask_ = {};
#endif
};

// For lines that are needed a whole block later. On Zen 4, fetching those into L1 halves the bandwidth.
FE_INLINE void prefetch_to_l2(const void* line) { __builtin_prefetch(line, 0, 2); }
FE_INLINE void prefetch_to_write(const void* line) { __builtin_prefetch(line, 1, 3); }

// For a whole, aligned cache line that nobody will read soon. finish_streaming makes such stores visible.
template <class V>
FE_INLINE void write_past_caches(void* to, V value) {
#if FE_X86_BITS == 512
  _mm512_stream_si512(static_cast<__m512i*>(to), __builtin_bit_cast(__m512i, value));
#else
  write(to, value);
#endif
}

FE_INLINE void finish_streaming() {
#if FE_X86_BITS == 512
  _mm_sfence();
#endif
}

// GCC would otherwise load it again for each use.
template <class V>
FE_INLINE void keep_in_register([[maybe_unused]] V& v) {
#if FE_X86_BITS > 0
  asm("" : "+v"(v));
#endif
}

template <class To, class From>
FE_INLINE To bits(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
FE_INLINE V magnitude(V x) {
  using Bits = decltype(x < x);
  return bits<V>(bits<Bits>(x) & ~bits<Bits>(-V{}));
}

// Of a comparison's result.
template <class V>
FE_INLINE bool all_lanes(V truths) {
#if FE_X86_BITS == 512
  return _mm512_movepi32_mask(bits<__m512i>(truths)) == 0xffff;
#elif FE_X86_BITS == 256
  return _mm256_movemask_ps(bits<__m256>(truths)) == 0xff;
#else
  for (int lane = 1; lane < kCount<V>; ++lane) truths[0] &= truths[lane];
  return truths[0];
#endif
}

template <class V, class T, int... Lane>
FE_INLINE V repeat(T value, std::integer_sequence<int, Lane...>) {
  return V{((void)Lane, value)...};
}

template <class V, class T>
FE_INLINE V repeat(T value) {
  return repeat<V>(value, std::make_integer_sequence<int, sizeof(V) / sizeof(T)>{});
}

template <class Pick, class V, int... Lane>
FE_INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::from(Lane, kCount<V>)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::from(Lane, kCount<V>)...});
#endif
}

// Lane i of the result is lane Pick::from(i, count) of a followed by b.
template <class Pick, class V>
FE_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kCount<V>>{});
}

// With blocks of Block lanes: a0 b0 a2 b2 ... or a1 b1 a3 b3 ...
template <int Block, int Odd>
struct Blocks {
  static constexpr int from(int lane, int count) {
    return (lane & Block ? count + lane - Block : lane) + Odd * Block;
  }
};

template <int Block>
struct SwappedBlocks {
  static constexpr int from(int lane, int) { return lane ^ Block; }
};
using SwappedPairs = SwappedBlocks<1>;

// Transposes a square of elements, each Parts lanes wide.
template <int Parts, class V, int Block = kCount<V> / 2>
FE_INLINE void transpose(V* rows) {
  if constexpr (Block >= Parts) {
    FE_UNROLL
    for (int i = 0; i < kCount<V> / Parts; ++i) {
      if (i & (Block / Parts)) continue;
      const V a = rows[i], b = rows[i + Block / Parts];
      rows[i] = shuffle<Blocks<Block, 0>>(a, b);
      rows[i + Block / Parts] = shuffle<Blocks<Block, 1>>(a, b);
    }
    transpose<Parts, V, Block / 2>(rows);
  }
}

template <class Ring, int Parts, int Count, class V, int Block = kCount<V> / 2>
FE_INLINE void fold(V* v) {
  if constexpr (Block >= Parts && Count == 1) {
    v[0] = Ring::add(v[0], shuffle<SwappedBlocks<Block>>(v[0], v[0]));
    fold<Ring, Parts, 1, V, Block / 2>(v);
  } else if constexpr (Block >= Parts) {
    constexpr int kHalf = Count / 2;
    FE_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      v[i] = Ring::add(shuffle<Blocks<Block, 0>>(v[i], v[i + kHalf]),
                       shuffle<Blocks<Block, 1>>(v[i], v[i + kHalf]));
    }
    fold<Ring, Parts, kHalf, V, Block / 2>(v);
  }
}

// Adds up the elements of each of Count vectors, sharing the shuffles between them.
template <class Ring, int Parts, int Count, class V>
FE_INLINE void add_across(V* v, LaneOf<V>* totals) {
  fold<Ring, Parts, Count>(v);
  constexpr int kElements = kCount<V> / Parts, kLeft = Count > kElements ? Count / kElements : 1;
  FE_UNROLL
  for (int i = 0; i < Count * Parts; ++i) {
    totals[i] = v[i / Parts % kLeft][i / Parts / kLeft * (kElements * kLeft / Count) * Parts + i % Parts];
  }
}

// Each lane holds the index of the element that it is a part of.
template <class V, int Parts>
FE_INLINE V lane_positions() {
  V positions = {};
  FE_UNROLL
  for (int lane = 0; lane < kCount<V>; ++lane) positions[lane] = lane / Parts;
  return positions;
}

// Complex numbers lie in a vector as (real, imaginary) pairs.
template <class V>
FE_INLINE V conjugate(V z) {
  return shuffle<Blocks<1, 0>>(z, shuffle<Blocks<1, 1>>(-z, -z));
}

// Factors of 1 or -1. They come from a table, so that a loop reads them once and does not branch.
template <class V>
FE_INLINE V signs_of_parts(bool negates_real, bool negates_imaginary) {
  static constexpr auto kSigns = [] {
    std::array<LaneOf<V>, 4 * kCount<V>> signs = {};
    for (int i = 0; i < 4 * kCount<V>; ++i) signs[i] = (i / kCount<V> >> i % 2) & 1 ? -1 : 1;
    return signs;
  }();
  return read<V>(kSigns.data() + (negates_real + 2 * negates_imaginary) * kCount<V>);
}

template <class V>
FE_INLINE V times_i(V z) {
  const V flipped = conjugate(z);
  return shuffle<SwappedPairs>(flipped, flipped);
}

// Writes those lanes of `numbers` whose `keys`, as unsigned numbers, are below the limit, and returns how
// many they are. It may write a whole vector.
FE_INLINE int write_where_below(int64_t* to, Vector<int64_t> numbers, Vector<int64_t> keys, uint64_t limit) {
#if FE_X86_BITS == 512
  const __mmask8 mask = _mm512_cmplt_epu64_mask(bits<__m512i>(keys), _mm512_set1_epi64(limit));
  write(to, _mm512_maskz_compress_epi64(mask, bits<__m512i>(numbers)));
  return __builtin_popcount(mask);
#elif FE_X86_BITS == 256
  alignas(32) static constexpr auto kWordsKept = [] {
    std::array<std::array<int32_t, 8>, 16> by_mask = {};
    for (int mask = 0; mask < 16; ++mask) {
      for (int word = 0, count = 0; word < 8; ++word) {
        if (mask >> word / 2 & 1) by_mask[mask][count++] = word;
      }
    }
    return by_mask;
  }();
  const int mask = _mm256_movemask_pd(bits<__m256d>(bits<Vector<uint64_t>>(keys) < limit));
  write(to, _mm256_permutevar8x32_epi32(bits<__m256i>(numbers), read<__m256i>(&kWordsKept[mask])));
  return __builtin_popcount(mask);
#else
  int count = 0;
  FE_UNROLL
  for (int lane = 0; lane < kWidth<int64_t>; ++lane) {
    to[count] = numbers[lane];
    count += uint64_t(keys[lane]) < limit;
  }
  return count;
#endif
}

template <class V>
FE_INLINE V permute_words(V v, Vector<int32_t> words) {
#if FE_X86_BITS == 512
  return bits<V>(_mm512_maskz_permutexvar_epi32(0xffff, bits<__m512i>(words), bits<__m512i>(v)));
#elif FE_X86_BITS == 256
  return bits<V>(_mm256_permutevar8x32_ps(bits<__m256>(v), bits<__m256i>(words)));
#else
  const auto from = bits<Vector<int32_t>>(v);
  Vector<int32_t> to = {};
  for (int i = 0; i < kWidth<int32_t>; ++i) to[i] = from[words[i] % kWidth<int32_t>];
  return bits<V>(to);
#endif
}

// The words of `a` followed by those of `b`. A number past both wraps around.
template <class V>
FE_INLINE Vector<int32_t> permute_words(V a, V b, Vector<int32_t> words) {
  using Words = Vector<int32_t>;
#if FE_X86_BITS == 512
  return bits<Words>(_mm512_permutex2var_epi32(bits<__m512i>(a), bits<__m512i>(words), bits<__m512i>(b)));
#else
  return (words & kWidth<int32_t>) == 0 ? permute_words(bits<Words>(a), words)
                                        : permute_words(bits<Words>(b), words);
#endif
}
