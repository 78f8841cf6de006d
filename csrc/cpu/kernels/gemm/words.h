// Narrow numbers multiply several terms at once, so a packed block is narrowed again, in place, to several
// terms a 32-bit word. With n words in a row, word w holds terms w, n + w, 2n + w and so on. Missing terms
// are zero. cpu/kernels/gemm/adjacent_terms.h has a quicker way for operands that run along the sum.

// One term's bits, at their place in the word.
template <Element Type, int Terms, class V>
FE_INLINE Words in_word(V term, int place) {
  if constexpr (Type == Element::Bool)
    return bits<Words>(term) << place;
  else if constexpr (Type == Element::BF16)
    return place == 0 ? bits<Words>(term) >> 16 : bits<Words>(term);
  else
    return (bits<Words>(term) & ((1u << 32 / Terms) - 1)) << 32 / Terms * place;
}

template <Element Type, int Terms, class Real>
void narrow_left(const PackedBlock<Real>& left, int64_t words) {
  const auto lanes = lane_positions<Vector<int32_t>, 1>();
  for (Real *row = left.first, *end = row + left.count * left.pitch; row < end; row += left.pitch) {
    for (int64_t word = 0; word < words; word += kWidth<Real>) {
      Words combined = {};
      FE_UNROLL
      for (int place = 0; place < Terms; ++place) {
        const int64_t term = place * words + word;
        if (term >= left.terms) break;
        const Words part = in_word<Type, Terms>(read<Vector<Real>>(row + term), place);
        combined |= lanes < int32_t(left.terms - term) ? part : Words{};
      }
      write(row + word, combined);
    }
  }
}

template <Element Type, int Terms, class Real>
void narrow_right(const PackedBlock<Real>& right, int64_t words, uint32_t flipped_bits = 0) {
  constexpr int64_t kRow = PackedBlock<Real>::kPanelWidth;
  for (int64_t column = 0; column < right.count; column += kWidth<Real>) {
    Real* const first = right.vector_at(column);
    for (int64_t word = 0; word < words; ++word) {
      Words combined = {};
      FE_UNROLL
      for (int place = 0; place < Terms; ++place) {
        const int64_t term = place * words + word;
        if (term < right.terms)
          combined |= in_word<Type, Terms>(read<Vector<Real>>(first + term * kRow), place);
      }
      write(first + word * kRow, combined ^ flipped_bits);
    }
  }
}

// VNNI multiplies signed bytes by unsigned ones, so 128 is added to every term on the right. A row's sums
// then start from minus 128 times the total of its terms, which is kept after its last word.
constexpr uint32_t kSignsOfBytes = 0x80808080;

FE_INLINE void narrow_left_to_bytes(const PackedBlock<int32_t>& left, int64_t words) {
  using V = Vector<int32_t>;
  const V lanes = lane_positions<V, 1>();
  for (int32_t *row = left.first, *end = row + left.count * left.pitch; row < end; row += left.pitch) {
    V totals = {};
    for (int64_t term = 0; term < left.terms; term += kWidth<int32_t>)
      totals += lanes < int32_t(left.terms - term) ? read<V>(row + term) : V{};
    int32_t total;
    add_across<Arithmetic, 1, 1>(&totals, &total);
    narrow_left<Element::I8, 4>(PackedBlock<int32_t>{row, 1, left.pitch, left.terms}, words);
    row[words] = -128 * total;
  }
}

template <Element Type, class Ring>
  requires(has_words(Type))
class Multiplier<Type, Ring> : public DirectMultiplier<Type, Ring> {
  using Direct = DirectMultiplier<Type, Ring>;
  using Real = typename Direct::Real;
  using Direct::plan_;
  static constexpr bool kMayUseUnit = kHasWideVectors && suits_matrix_unit(Type);
  static constexpr bool kMayUseBytes = kHasWideVectors && Type == Element::I8;
  static constexpr int kTerms = terms_in_word(Type, Method::Words);

 public:
  using Direct::Direct;

  FE_INLINE int64_t words_for(int64_t terms) const {
    if (plan_.method == Method::Direct) return terms;
    const int64_t words = ceil_div(terms, terms_in_word(Type, plan_.method));
    return on_unit() ? round_up(words, kUnitSide) : words;
  }

  FE_INLINE void take_left(const PackedBlock<Real>& left) const {
    if constexpr (kMayUseBytes) {
      if (in_bytes()) return narrow_left_to_bytes(left, words_for(left.terms));
    }
    if (on_unit()) return narrow_left<Type, kMostTerms>(left, words_for(left.terms));
    if (plan_.method == Method::Words) narrow_left<Type, kTerms>(left, words_for(left.terms));
  }
  FE_INLINE void take_right(const PackedBlock<Real>& right) const {
    if (in_bytes()) return narrow_right<Type, kMostTerms>(right, words_for(right.terms), kSignsOfBytes);
    if (on_unit()) return narrow_right<Type, kMostTerms>(right, words_for(right.terms));
    if (plan_.method == Method::Words) narrow_right<Type, kTerms>(right, words_for(right.terms));
  }

  // A signal handler that runs between two blocks may use the matrix unit too.
  FE_INLINE void begin_block() const {
    if (on_unit()) MatrixUnit::configure();
  }
  FE_INLINE void end_block() const {
    if (on_unit()) MatrixUnit::release();
  }

  FE_INLINE void multiply(const Tile<Real>& tile, int64_t rows, int64_t vectors) const {
    if constexpr (kMayUseUnit) {
      if (on_unit()) return multiply_on_unit<Type>(tile, plan_.left_pitch, rows, vectors);
    }
    if constexpr (kMayUseBytes) {
      if (in_bytes()) return Tiles<Ring, Real, 1, Panel::Bytes>::multiply(tile, rows, vectors);
    }
    if constexpr (Type != Element::Bool && (kHasWideVectors || is_integer(Type))) {
      if constexpr (is_integer(Type) && FE_X86_BITS == 512) {
        if (plan_.method == Method::Words && plan_.fuses_pairs)
          return Tiles<Ring, Real, 1, Panel::FusedPairs>::multiply(tile, rows, vectors);
      }
      if (plan_.method == Method::Words)
        return Tiles<Ring, Real, 1, Panel::Pairs>::multiply(tile, rows, vectors);
    }
    Direct::multiply(tile, rows, vectors);  // for bools, the same operations serve many bits as one
  }

 private:
  static constexpr int kMostTerms = terms_in_word(Type, Method::MatrixUnit);
  FE_INLINE bool in_bytes() const { return kMayUseBytes && plan_.method == Method::Bytes; }
  FE_INLINE bool on_unit() const { return kMayUseUnit && plan_.method == Method::MatrixUnit; }
};
