// How the tiles multiply packed blocks: see Method in cpu/kernels/gemm/plan.h. Each kind of element that has
// a method of its own specialises Multiplier, and has the direct method to fall back on.

// Rows of the left operand, or columns of the right one in panels.
template <class Real>
struct PackedBlock {
  static constexpr int64_t kPanelWidth = kGeometry.tile_vectors * kWidth<Real>;

  Real* first;
  int64_t count;
  int64_t pitch;  // of the rows, or of the panels
  int64_t terms;

  // The first term of some columns.
  FE_INLINE Real* vector_at(int64_t column) const {
    return first + column / kPanelWidth * pitch + column % kPanelWidth;
  }
};

// Sums that still need some work before they go where a tile was aimed.
template <class Real, int Rows = kGeometry.tile_rows>
struct TileBuffer {
  static constexpr int64_t kWide = PackedBlock<Real>::kPanelWidth;
  using V = Vector<Real>;

  FE_INLINE Real* at(int64_t row, int64_t vector) { return sums + row * kWide + vector * kWidth<Real>; }

  // The same tile, aimed here, on operands of another type of the same size.
  template <class Other>
  FE_INLINE Tile<Other> receive(const Tile<Real>& tile) {
    static constexpr auto kRows = [] {
      std::array<int64_t, Rows> rows = {};
      for (int row = 0; row < Rows; ++row) rows[row] = row * kWide;
      return rows;
    }();
    Tile<Other> aimed = bits<Tile<Other>>(tile);
    aimed.to = reinterpret_cast<Other*>(sums);
    aimed.to_rows = kRows.data();
    for (int v = 0; v < kGeometry.tile_vectors; ++v) aimed.to_columns[v] = v * kWidth<Real>;
    aimed.alpha = 1;
    aimed.beta = 0;
    aimed.addend = {};
    return aimed;
  }

  // Like a tile, this reads all before it writes.
  template <class Ring>
  FE_INLINE void deliver(const Tile<Real>& tile, int64_t rows, int64_t vectors) {
    for (int64_t row = 0; row < rows; ++row) {
      Real* const to = tile.to + tile.to_rows[row];
      V totals[kGeometry.tile_vectors] = {};
      FE_UNROLL
      for (int v = 0; v < kGeometry.tile_vectors; ++v) {
        if (v == vectors) break;
        totals[v] = Ring::kIsPlain ? read<V>(at(row, v)) * tile.alpha : read<V>(at(row, v));
        if (tile.addend.first) totals[v] += tile.addend.at(row, v);
        if (tile.beta == 0) continue;
        const V old = read<V>(to + tile.to_columns[v]);
        totals[v] = Ring::add(totals[v], Ring::kIsPlain ? old * tile.beta : old);
      }
      FE_UNROLL
      for (int v = 0; v < kGeometry.tile_vectors; ++v) {
        if (v < vectors) write(to + tile.to_columns[v], totals[v]);
      }
    }
  }

  alignas(kLineBytes) Real sums[Rows * kWide];
};

template <Element Type, class Ring>
class DirectMultiplier {
 public:
  using Real = typename Elements<Type>::Real;

  explicit DirectMultiplier(const GemmPlan& plan) : plan_(plan) {}

  // How many steps a tile takes through this many terms.
  FE_INLINE int64_t words_for(int64_t terms) const { return terms; }
  // Each block is shown here once it has been packed, the right one first.
  FE_INLINE void take_left(const PackedBlock<Real>&) const {}
  FE_INLINE void take_right(const PackedBlock<Real>&) const {}
  FE_INLINE void begin_block() const {}
  FE_INLINE void end_block() const {}

  FE_INLINE void multiply(const Tile<Real>& tile, int64_t rows, int64_t vectors) const {
    constexpr int kParts = Elements<Type>::kParts;
    if constexpr (may_read_in_place(Type) && Ring::kIsPlain) {
      if (plan_.right_in_place)
        return Tiles<Ring, Real, kParts, Panel::InPlace>::multiply(tile, rows, vectors);
    }
    Tiles<Ring, Real, kParts, Panel::Packed>::multiply(tile, rows, vectors);
  }

 protected:
  const GemmPlan& plan_;
};

template <Element Type, class Ring>
class Multiplier : public DirectMultiplier<Type, Ring> {
 public:
  using DirectMultiplier<Type, Ring>::DirectMultiplier;
};
