// A processor multiplies doubles several times as fast as 64-bit integers. Two blocks whose entries are so
// small that no sum of theirs is rounded are converted in place, and multiplied so.

template <>
class Multiplier<Element::I64, Arithmetic> : public DirectMultiplier<Element::I64, Arithmetic> {
  using Block = PackedBlock<int64_t>;
  using V = Vector<int64_t>;
  using Doubles = Vector<double>;

 public:
  using DirectMultiplier::DirectMultiplier;

  void take_right(const Block& right) {
    if (plan_.method != Method::Doubles) return;
    right_ = right;
    in_doubles_ = false;
    Magnitude magnitude;
    over_right(magnitude);
    right_bits_ = magnitude.bits();
  }

  void take_left(const Block& left) {
    if (plan_.method != Method::Doubles) return;
    Magnitude magnitude;
    over_left(left, magnitude);
    const bool fits =
        magnitude.bits() + right_bits_ + int(std::bit_width(uint64_t(left.terms))) <= kExactBits;
    ToDoubles to_doubles;
    ToIntegers to_integers;
    if (fits) over_left(left, to_doubles);
    if (fits && !in_doubles_) over_right(to_doubles);
    if (!fits && in_doubles_) over_right(to_integers);
    in_doubles_ = fits;
  }

  FE_INLINE void multiply(const Tile<int64_t>& tile, int64_t rows, int64_t vectors) const {
    if (!in_doubles_) return DirectMultiplier::multiply(tile, rows, vectors);
    TileBuffer<int64_t> buffer;
    Tiles<Arithmetic, double, 1, Panel::Packed>::multiply(buffer.receive<double>(tile), rows, vectors);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t v = 0; v < vectors; ++v) ToIntegers()(buffer.at(row, v));
    }
    buffer.deliver<Arithmetic>(tile, rows, vectors);
  }

 private:
  // The conversions go through the lowest bits of a large double, since AVX2 has no instruction for them.
  static constexpr int kExactBits = 51;
  static constexpr double kRounder = Floating<double>::kRounder;

  struct ToDoubles {
    FE_INLINE void operator()(int64_t* at) const {
      write(at, bits<Doubles>(read<V>(at) + std::bit_cast<int64_t>(kRounder)) - kRounder);
    }
  };
  struct ToIntegers {
    FE_INLINE void operator()(int64_t* at) const {
      write(at, bits<V>(read<Doubles>(at) + kRounder) - std::bit_cast<int64_t>(kRounder));
    }
  };
  // No entry's magnitude is above 2^bits().
  struct Magnitude {
    FE_INLINE void operator()(const int64_t* at) { seen |= read<V>(at) ^ (read<V>(at) < 0); }
    FE_INLINE int bits() const {
      uint64_t all = 0;
      for (int lane = 0; lane < kWidth<int64_t>; ++lane) all |= seen[lane];
      return std::bit_width(all);
    }
    V seen = {};
  };

  // Packing has filled each last vector with repeats of an entry.
  template <class Visitor>
  static FE_INLINE void over_left(const Block& left, Visitor& visit) {
    for (int64_t row = 0; row < left.count; ++row) {
      for (int64_t term = 0; term < left.terms; term += kWidth<int64_t>)
        visit(left.first + row * left.pitch + term);
    }
  }
  template <class Visitor>
  FE_INLINE void over_right(Visitor& visit) const {
    const Block right = right_;
    for (int64_t column = 0; column < right.count; column += kWidth<int64_t>) {
      int64_t* const first = right.vector_at(column);
      for (int64_t term = 0; term < right.terms; ++term) visit(first + term * Block::kPanelWidth);
    }
  }

  Block right_ = {};
  int right_bits_ = 0;
  bool in_doubles_ = false;
};
