// Narrow numbers multiply several terms at once, so a packed block is narrowed again, in place, to several
// terms a 32-bit word. With n words in a row, word w holds terms w, n + w, 2n + w and so on. Missing terms
// are zero.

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
void narrow_right(const PackedBlock<Real>& right, int64_t words) {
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
      write(first + word * kRow, combined);
    }
  }
}

template <Element Type, class Ring>
  requires(has_words(Type))
class Multiplier<Type, Ring> : public DirectMultiplier<Type, Ring> {
  using Direct = DirectMultiplier<Type, Ring>;
  using Real = typename Direct::Real;
  using Direct::plan_;
  static constexpr bool kMayUseUnit = kHasWideVectors && suits_matrix_unit(Type);
  static constexpr int kTerms = terms_in_word(Type, Method::Words);

 public:
  using Direct::Direct;

  FE_INLINE int64_t words_for(int64_t terms) const {
    if (plan_.method == Method::Direct) return terms;
    return on_unit() ? round_up(ceil_div(terms, kTermsOnUnit), kUnitSide) : ceil_div(terms, kTerms);
  }

  FE_INLINE void take_left(const PackedBlock<Real>& left) const {
    if (on_unit()) return narrow_left<Type, kTermsOnUnit>(left, words_for(left.terms));
    if (plan_.method == Method::Words) narrow_left<Type, kTerms>(left, words_for(left.terms));
  }
  FE_INLINE void take_right(const PackedBlock<Real>& right) const {
    if (on_unit()) return narrow_right<Type, kTermsOnUnit>(right, words_for(right.terms));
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
  static constexpr int kTermsOnUnit = terms_in_word(Type, Method::MatrixUnit);
  FE_INLINE bool on_unit() const { return kMayUseUnit && plan_.method == Method::MatrixUnit; }
};
