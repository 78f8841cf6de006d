// In log space, the ordinary tile multiplies exponentials that are shifted by the maxima of their rows and
// columns. Where those maxima belong to different terms, a sum can be so small that terms which matter have
// underflowed. Such a vector of outputs is computed again, exactly, from the packed blocks.
//
// The exponentials lie plan.exponentials_at past the blocks. A row's shift is in its last place there, and a
// column's follows its last term.

template <Element Type>
class Multiplier<Type, LogSpace> : public DirectMultiplier<Type, LogSpace> {
  using Real = typename Elements<Type>::Real;
  using V = Vector<Real>;
  using F = Floating<Real>;
  using DirectMultiplier<Type, LogSpace>::plan_;
  static constexpr int64_t kPanelWidth = PackedBlock<Real>::kPanelWidth;

  // Each factor is scaled by 2^kScale, which puts the upper half of the type's range to use too.
  static constexpr int kScale = (F::kExponentOfOne + 1) * 7 / 16;
  // The terms that a block can lose are below the last bit of a sum this large.
  static constexpr Real kLeastSafeSum =
      std::bit_cast<Real>(typename F::Word(kScale + F::kFractionBits + 12) << F::kFractionBits);

 public:
  using DirectMultiplier<Type, LogSpace>::DirectMultiplier;

  // Packing has filled each last vector with repeats of an entry. A NaN or an infinite shift makes a sum NaN.
  void take_left(const PackedBlock<Real>& left) const {
    for (const Real *row = left.first, *end = row + left.count * left.pitch; row < end; row += left.pitch) {
      V most = read<V>(row);
      for (int64_t term = 0; term < left.terms; term += kWidth<Real>)
        most = greater(read<V>(row + term), most);
      Real shift;
      add_across<Tropical<true>, 1, 1>(&most, &shift);
      Real* const to = const_cast<Real*>(row) + plan_.exponentials_at;
      for (int64_t term = 0; term < left.terms; term += kWidth<Real>)
        write(to + term, exponential<kScale>(read<V>(row + term) - shift));
      to[left.pitch - 1] = shift;
    }
  }

  void take_right(const PackedBlock<Real>& right) const {
    const int64_t end = right.terms * kPanelWidth;
    for (int64_t column = 0; column < right.count; column += kWidth<Real>) {
      Real *const from = right.vector_at(column), *const to = from + plan_.exponentials_at;
      V shift = read<V>(from);
      for (int64_t at = 0; at < end; at += kPanelWidth) shift = greater(read<V>(from + at), shift);
      for (int64_t at = 0; at < end; at += kPanelWidth)
        write(to + at, exponential<kScale>(read<V>(from + at) - shift));
      write(to + end, shift);
    }
  }

  void multiply(const Tile<Real>& tile, int64_t rows, int64_t vectors) const {
    TileBuffer<Real> buffer;
    Tile<Real> shifted = buffer.template receive<Real>(tile);
    shifted.left += plan_.exponentials_at;
    shifted.panel += plan_.exponentials_at;
    {
      [[maybe_unused]] const platform::WithoutSubnormals quick;
      Tiles<Arithmetic, Real, 1, Panel::Packed>::multiply(shifted, rows, vectors);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Real row_shift = shifted.left[tile.left_rows[row] + plan_.left_pitch - 1];
      for (int64_t v = 0; v < vectors; ++v) {
        const V sum = read<V>(buffer.at(row, v));
        const V column_shift = read<V>(shifted.panel + tile.terms * kPanelWidth + v * kWidth<Real>);
        V value = (column_shift + row_shift) + logarithm<2 * kScale>(sum);
        if (const auto is_safe = sum >= kLeastSafeSum; !all_lanes(is_safe))
          value = is_safe
                      ? value
                      : exactly(tile.left + tile.left_rows[row], tile.panel + v * kWidth<Real>, tile.terms);
        write(buffer.at(row, v), value);
      }
    }
    buffer.template deliver<LogSpace>(tile, rows, vectors);
  }

 private:
  static FE_INLINE V greater(V a, V b) { return a > b ? a : b; }

  static V exactly(const Real* left, const Real* right, int64_t terms) {
    const auto term = [&](int64_t k) FE_INLINE_LAMBDA { return read<V>(right + k * kPanelWidth) + left[k]; };
    V most = term(terms - 1);
    for (int64_t k = 0; k + 1 < terms; k += 2) most = greater(greater(term(k), term(k + 1)), most);
    V sum = {};
    for (int64_t k = 0; k < terms; ++k) sum += exponential(term(k) == most ? V{} : term(k) - most);
    return RunningLog<V>::total(most, sum);
  }
};
