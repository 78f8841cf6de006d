// Where the left operand runs along the sum, its neighbouring terms already make the words that the tiles
// multiply. So these blocks are packed word by word, and are never widened.

constexpr bool may_have_adjacent_terms(Element type) {
  return kHasWideVectors && (type == Element::BF16 || type == Element::I8);
}

template <Element Type>
class WordPacker {
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;
  static constexpr int kLanes = E::kLanes, kTerms = sizeof(Real) / sizeof(Item), kRowsAhead = 4;
  static constexpr int64_t kRow = PackedBlock<Real>::kPanelWidth;
  static constexpr uint32_t kFlipped = Type == Element::I8 ? kSignsOfBytes : 0;

 public:
  static void pack_left(const void* operand, int64_t origin, const Line rows, const PackedBlock<Real> to) {
    const Item* const from = static_cast<const Item*>(operand) + origin;
    const int64_t words = to.terms / kTerms;
    for (int64_t row = 0; row < rows.count; ++row) {
      const Item *const source = from + rows.offsets[row], *const ahead =
                                                               from + rows.offsets[row + kRowsAhead];
      Real* const packed = to.first + row * to.pitch;
      Vector<int32_t> start = {};
      for (int64_t word = 0; word < words; word += kLanes) {
        __builtin_prefetch(ahead + word * kTerms);
        const Words terms = read_words(source + word * kTerms, words - word);
        write(packed + word, terms);
        if constexpr (Type == Element::I8)
          start = add_byte_products(start, bits<Vector<int32_t>>(terms),
                                    repeat<Vector<int32_t>>(int32_t(kFlipped)));
      }
      if constexpr (Type == Element::I8) {  // as in narrow_left_to_bytes
        start = -start;
        add_across<Arithmetic, 1, 1>(&start, packed + words);
      }
    }
  }

  static void pack_right(const void* operand, int64_t origin, int64_t step, const Line columns,
                         const PackedBlock<Real> to) {
    const Item* const from = static_cast<const Item*>(operand) + origin;
    step == 1 ? transpose_words(from, columns, to) : interleave_rows(from, step, columns, to);
  }

 private:
  static FE_INLINE Words read_words(const Item* from, int64_t count) {
    return count >= kLanes ? read<Words>(from) : FirstWords(count).read<Words>(from);
  }

  static void transpose_words(const Item* from, const Line columns, const PackedBlock<Real> to) {
    const int64_t words = to.terms / kTerms;
    for (int64_t column = 0; column < columns.count; column += kLanes) {
      const int64_t* const offsets = columns.offsets + column;
      const int64_t* const ahead = column + kLanes < columns.count ? offsets + kLanes : offsets;
      Real* const packed = to.vector_at(column);
      for (int64_t word = 0; word < words; word += kLanes) {
        Words square[kLanes];
        FE_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = read_words(from + offsets[i] + word * kTerms, words - word);
          prefetch_to_l2(from + ahead[i] + word * kTerms);
        }
        transpose<1>(square);
        FE_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (word + i < words) write(packed + (word + i) * kRow, square[i] ^ kFlipped);
        }
      }
    }
  }

  static void interleave_rows(const Item* from, int64_t step, const Line columns,
                              const PackedBlock<Real> to) {
    for (int64_t word = 0; word < to.terms / kTerms; ++word, from += kTerms * step) {
      for (int64_t column = 0; column < columns.count; column += kLanes) {
        Words terms = {};
        FE_UNROLL
        for (int place = 0; place < kTerms; ++place) {
          const Item* const row = from + place * step;
          terms |= in_word<Type, kTerms>(
              Packer<Type>::fetch(row, row + 2 * kRowsAhead * step, columns, column), place);
        }
        write(to.vector_at(column) + word * kRow, terms ^ kFlipped);
      }
    }
  }
};
