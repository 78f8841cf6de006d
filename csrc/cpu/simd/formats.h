// How each element type is stored, and how it widens to the numbers that the kernels compute with.

// Between narrow integers and the 32 bits that they are computed in. Left to itself, GCC moves bytes one by
// one.
template <class Narrow>
FE_INLINE Vector<int32_t> load_widened(const Narrow* from) {
  [[maybe_unused]] constexpr bool kIsByte = sizeof(Narrow) == 1, kIsSigned = std::is_signed_v<Narrow>;
#if FE_X86_BITS == 512
  if constexpr (kIsByte) {
    const auto bytes = read<__m128i>(from);
    return bits<Vector<int32_t>>(kIsSigned ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes)
                                           : _mm512_maskz_cvtepu8_epi32(0xffff, bytes));
  } else {
    const auto halves = read<__m256i>(from);
    return bits<Vector<int32_t>>(kIsSigned ? _mm512_maskz_cvtepi16_epi32(0xffff, halves)
                                           : _mm512_maskz_cvtepu16_epi32(0xffff, halves));
  }
#elif FE_X86_BITS == 256
  if constexpr (kIsByte) {
    const __m128i bytes = _mm_cvtsi64_si128(read<int64_t>(from));
    return bits<Vector<int32_t>>(kIsSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
  } else {
    const auto halves = read<__m128i>(from);
    return bits<Vector<int32_t>>(kIsSigned ? _mm256_cvtepi16_epi32(halves) : _mm256_cvtepu16_epi32(halves));
  }
#else
  return __builtin_convertvector(read<Vector<Narrow, kWidth<int32_t>>>(from), Vector<int32_t>);
#endif
}

template <class Narrow>
FE_INLINE void store_low_bits(Narrow* to, Vector<int32_t> v) {
#if FE_X86_BITS == 512
  if constexpr (sizeof(Narrow) == 1)
    write(to, _mm512_maskz_cvtepi32_epi8(0xffff, bits<__m512i>(v)));
  else
    write(to, _mm512_maskz_cvtepi32_epi16(0xffff, bits<__m512i>(v)));
#else
#if FE_X86_BITS == 256
  if constexpr (sizeof(Narrow) == 1) {
    const __m256i in_each_half = _mm256_shuffle_epi8(bits<__m256i>(v), _mm256_set1_epi32(0x0c080400));
    const auto together = permute_words(in_each_half, Vector<int32_t>{0, 4});
    return write(to, _mm_cvtsi128_si64(_mm256_castsi256_si128(together)));
  }
#endif
  write(to, __builtin_convertvector(v, Vector<Narrow, kWidth<int32_t>>));
#endif
}

template <class StoredAs, class ComputedAs, int PartCount = 1>
struct PlainFormat {
  using Stored = StoredAs;
  using Real = ComputedAs;
  static constexpr int kParts = PartCount;

  static FE_INLINE Real widen(Stored x) { return x; }
  static FE_INLINE Stored narrow(Real x) { return static_cast<Stored>(x); }
  static FE_INLINE Vector<Real> load(const Stored* from) {
    if constexpr (sizeof(Stored) < sizeof(Real))
      return bits<Vector<Real>>(load_widened(from));
    else
      return read<Vector<Real>>(from);
  }
  static FE_INLINE void store(Stored* to, Vector<Real> v) {
    if constexpr (sizeof(Stored) < sizeof(Real))
      store_low_bits(to, bits<Vector<int32_t>>(v));
    else
      write(to, v);
  }
};

using Words = Vector<uint32_t>;

template <Element Type>
struct Format;
template <>
struct Format<Element::U8> : PlainFormat<uint8_t, int32_t> {};
template <>
struct Format<Element::I8> : PlainFormat<int8_t, int32_t> {};
template <>
struct Format<Element::I16> : PlainFormat<int16_t, int32_t> {};
template <>
struct Format<Element::I32> : PlainFormat<int32_t, int32_t> {};
template <>
struct Format<Element::I64> : PlainFormat<int64_t, int64_t> {};
template <>
struct Format<Element::F32> : PlainFormat<float, float> {};
template <>
struct Format<Element::F64> : PlainFormat<double, double> {};
template <>
struct Format<Element::C64> : PlainFormat<float, float, 2> {};
template <>
struct Format<Element::C128> : PlainFormat<double, double, 2> {};

template <>
struct Format<Element::Bool> : PlainFormat<uint8_t, int32_t> {
  // Any byte but 0 is true. Pillow's masks hold 255.
  static FE_INLINE Real widen(Stored x) { return x != 0; }
  static FE_INLINE Vector<Real> load(const Stored* from) { return (PlainFormat::load(from) != 0) & 1; }
  static FE_INLINE Stored narrow(Real x) { return x != 0; }
  static FE_INLINE void store(Stored* to, Vector<Real> v) { PlainFormat::store(to, (v != 0) & 1); }
};

template <>
struct Format<Element::BF16> : PlainFormat<uint16_t, float> {
  template <class Integer, class Float>
  static FE_INLINE Integer round_to_even(Float x) {
    const Integer word = bits<Integer>(x);
    return x == x ? (word + 0x7fff + ((word >> 16) & 1)) >> 16 : repeat<Integer>(0x7fc0u);
  }
  static FE_INLINE Real widen(Stored x) { return bits<float>(uint32_t{x} << 16); }
  static FE_INLINE Stored narrow(Real x) { return round_to_even<uint32_t>(x); }
  static FE_INLINE Vector<Real> load(const Stored* from) {
    return bits<Vector<Real>>(bits<Words>(load_widened(from)) << 16);
  }
  static FE_INLINE void store(Stored* to, Vector<Real> v) {
    store_low_bits(to, bits<Vector<int32_t>>(round_to_even<Words>(v)));
  }
};

template <>
struct Format<Element::F16> : PlainFormat<uint16_t, float> {
#if FE_X86_BITS
  static FE_INLINE Real widen(Stored x) {
    __m128i alone = _mm_cvtsi32_si128(x);
    asm("" : "+x"(alone));  // or Clang leaves old bits in the other lanes, which can raise the invalid flag
    return _mm_cvtss_f32(_mm_cvtph_ps(alone));
  }
  static FE_INLINE Stored narrow(Real x) { return _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(x), 0), 0); }
#endif
#if FE_X86_BITS == 512
  static FE_INLINE Vector<Real> load(const Stored* from) {
    return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
  }
  static FE_INLINE void store(Stored* to, Vector<Real> v) { write(to, _mm512_maskz_cvtps_ph(0xffff, v, 0)); }
#elif FE_X86_BITS == 256
  static FE_INLINE Vector<Real> load(const Stored* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
  static FE_INLINE void store(Stored* to, Vector<Real> v) { write(to, _mm256_cvtps_ph(v, 0)); }
#else
  template <class Float, class Integer>
  static FE_INLINE Float decode(Integer half) {
    const Integer magnitude = (half & 0x7fff) << 13, rebiased = magnitude + (112u << 23);
    // A subnormal is read as a normal number with the least exponent, less its implicit one.
    const Integer subnormal = bits<Integer>(bits<Float>(rebiased + (1u << 23)) - 0x1p-14f);
    const Integer word = magnitude >= 31u << 23 ? rebiased + (112u << 23)
                         : magnitude < 1u << 23 ? subnormal
                                                : rebiased;
    return bits<Float>(word | (half & 0x8000) << 16);
  }
  template <class Integer, class Float>
  static FE_INLINE Integer encode(Float x) {
    const Integer word = bits<Integer>(x), magnitude = word & 0x7fffffff;
    // Adding a half leaves a subnormal's ten bits, rounded, at the bottom of the word.
    const Integer subnormal = bits<Integer>(bits<Float>(magnitude) + 0.5f) - (126u << 23);
    const Integer normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const Integer special = magnitude > 255u << 23 ? repeat<Integer>(0x7e00u) : repeat<Integer>(0x7c00u);
    const Integer half = magnitude >= 143u << 23 ? special : magnitude < 113u << 23 ? subnormal : normal;
    return half | ((word >> 16) & 0x8000);
  }
  static FE_INLINE Real widen(Stored x) { return decode<float>(uint32_t{x}); }
  static FE_INLINE Stored narrow(Real x) { return encode<uint32_t>(x); }
  static FE_INLINE Vector<Real> load(const Stored* from) {
    return decode<Vector<Real>>(bits<Words>(load_widened(from)));
  }
  static FE_INLINE void store(Stored* to, Vector<Real> v) {
    store_low_bits(to, bits<Vector<int32_t>>(encode<Words>(v)));
  }
#endif
};

#if FE_X86_BITS > 0
// Each complex128 is one load, where the compiler would make two.
FE_INLINE Vector<double> gather_pairs(const double* from, const int64_t* offsets) {
  const __m256d first = _mm256_loadu2_m128d(from + 2 * offsets[1], from + 2 * offsets[0]);
#if FE_X86_BITS == 512
  const __m256d second = _mm256_loadu2_m128d(from + 2 * offsets[3], from + 2 * offsets[2]);
  return _mm512_maskz_insertf64x4(0xff, _mm512_castpd256_pd512(first), second, 1);
#else
  return first;
#endif
}
#endif

// Reads and writes that count in elements, whatever the type.
template <Element Type>
struct Elements : Format<Type> {
  using Base = Format<Type>;
  using Base::kParts;
  using Real = typename Base::Real;
  using Stored = typename Base::Stored;
  using V = Vector<Real>;
  using One = Vector<Real, kParts>;
  static constexpr int kLanes = kWidth<Real> / kParts;

  struct Item {
    Stored part[kParts];
  };

  static FE_INLINE V load(const Item* from) { return Base::load(reinterpret_cast<const Stored*>(from)); }
  static FE_INLINE void store(Item* to, V v) { Base::store(reinterpret_cast<Stored*>(to), v); }

  static FE_INLINE One load_one(const Item* from) {
    if constexpr (kParts == 2)
      return read<One>(from);
    else
      return Base::widen(from->part[0]);
  }

  static FE_INLINE V broadcast(const Item* from) {
    if constexpr (kParts == 1)
      return repeat<V>(load_one(from));
    else if constexpr (Type == Element::C64)
      return bits<V>(repeat<Vector<double>>(read<double>(from)));
#if FE_X86_BITS == 512  // or GCC builds it in memory, piece by piece
    else if constexpr (Type == Element::C128)
      return _mm512_maskz_broadcast_f64x2(0xff, read<__m128d>(from));
#endif
    else
      return shuffle<Blocks<1, 0>>(repeat<V>(from->part[0]), repeat<V>(from->part[1]));
  }

  static FE_INLINE V gather(const Item* from, const int64_t* offsets) {
    if constexpr (Type == Element::C64) {
      return bits<V>(gather_as<double>(from, offsets, std::make_integer_sequence<int, kLanes>{}));
#if FE_X86_BITS > 0
    } else if constexpr (Type == Element::C128) {
      return gather_pairs(reinterpret_cast<const double*>(from), offsets);
#endif
    } else {
      const auto stored = gather_as<Stored>(from, offsets, std::make_integer_sequence<int, kWidth<Real>>{});
      return Base::load(reinterpret_cast<const Stored*>(&stored));
    }
  }

 private:
  template <class Piece, int... Lane>
  static FE_INLINE Vector<Piece, sizeof...(Lane)> gather_as(const Item* from, const int64_t* offsets,
                                                            std::integer_sequence<int, Lane...>) {
    constexpr int kPieces = sizeof(Item) / sizeof(Piece);
    return Vector<Piece, sizeof...(Lane)>{
        read<Piece>(from[offsets[Lane / kPieces]].part + Lane % kPieces)...};
  }
};

// Fewer elements than a vector holds, of a type that is computed as it is stored, or of 16-bit floats.
template <Element Type>
struct FirstElements {
  using E = Elements<Type>;
  using Item = typename E::Item;
  using V = typename E::V;

  FE_INLINE explicit FirstElements(int its_count)
      : count(its_count), words(count * sizeof(typename E::One) / 4) {}

  FE_INLINE V load(const Item* from) const {
    if constexpr (!is_half(Type)) return words.read<V>(from);
    Item whole[E::kLanes];
    read_halves(whole, from, count);
    return E::load(whole);
  }
  FE_INLINE void store(Item* to, V v) const {
    if constexpr (!is_half(Type)) return words.write(to, v);
    Item whole[E::kLanes];
    E::store(whole, v);
    write_halves(to, whole, count);
  }

  int count;
  FirstWords words;
};

// Calls Visitor<type>::run(arguments...).
template <template <Element> class Visitor, class... Arguments>
FE_INLINE auto with_element(Element type, const Arguments&... arguments) {
  switch (type) {
    case Element::Bool: return Visitor<Element::Bool>::run(arguments...);
    case Element::U8: return Visitor<Element::U8>::run(arguments...);
    case Element::I8: return Visitor<Element::I8>::run(arguments...);
    case Element::I16: return Visitor<Element::I16>::run(arguments...);
    case Element::I32: return Visitor<Element::I32>::run(arguments...);
    case Element::I64: return Visitor<Element::I64>::run(arguments...);
    case Element::F16: return Visitor<Element::F16>::run(arguments...);
    case Element::BF16: return Visitor<Element::BF16>::run(arguments...);
    case Element::F32: return Visitor<Element::F32>::run(arguments...);
    case Element::F64: return Visitor<Element::F64>::run(arguments...);
    case Element::C64: return Visitor<Element::C64>::run(arguments...);
    default: return Visitor<Element::C128>::run(arguments...);
  }
}

// Calls Loops<type, ring>::run(plan, job) for the job's element type and semiring.
template <template <Element, class> class Loops>
struct WithRing {
  template <Element Type>
  using Plain = Loops<Type, std::conditional_t<Type == Element::Bool, Logic, Arithmetic>>;

  template <class Plan>
  static FE_INLINE void run(const Plan& plan, const Job& job) {
    const Element type = job.types.element[kLeft];
    if (job.types.semiring == Semiring::Plain) return with_element<Plain>(type, plan, job);
    const auto in_ring = [&]<class Ring>(Ring) {
      type == Element::F32 ? Loops<Element::F32, Ring>::run(plan, job)
                           : Loops<Element::F64, Ring>::run(plan, job);
    };
    if (job.types.semiring == Semiring::Log) return in_ring(LogSpace());
    job.types.semiring == Semiring::MaxPlus ? in_ring(Tropical<true>()) : in_ring(Tropical<false>());
  }
};
