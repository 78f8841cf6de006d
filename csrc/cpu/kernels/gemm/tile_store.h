// Stores a tile that could not go straight from its registers to the result.

template <Element Type, class Ring>
class TileStore {
  using E = Elements<Type>;
  using Real = typename E::Real;
  using V = typename E::V;
  static constexpr int kParts = E::kParts, kLanes = E::kLanes;

 public:
  struct Finished {
    const Real* values;
    int64_t pitch;  // of its rows, in reals
    int64_t origin;
    const int64_t* rows;
    int64_t height;
    int64_t run;  // of rows that are contiguous in the result, from the first to the end of the block at most
    bool adds;    // to what earlier blocks of the sum left in the result
  };

  explicit TileStore(const Job& job)
      : store_(job),
        is_scaled_(job.scaling && job.types.element[kResult] == accumulator_of(Type)),
        wide_(is_scaled_ || store_.template direct<accumulator_of(Type)>() ? static_cast<Real*>(job.result)
                                                                           : nullptr) {}

  // The result, if tiles may write to it from their registers, and the factors that they then apply.
  Real* direct() const { return store_.factors().are_real ? wide_ : nullptr; }
  Real alpha() const { return store_.factors().alpha.real; }
  Real beta() const { return store_.factors().beta.real; }

  FE_INLINE void put(const Finished& tile, const Line& columns) const {
    if (!wide_) return convert(tile, columns);
    if (tile.run >= round_up(tile.height, kLanes)) return put_transposed(tile, columns);
    for (int64_t column = 0; column < columns.count;) {
      const int64_t run = std::min<int64_t>(columns.runs[column], columns.count - column);
      column += kHasMasks && run < kLanes && !tile.adds && !is_scaled()
                    ? put_masked(tile, column, columns.offsets[column], run)
                    : put_piece<kLanes>(tile, column, columns.offsets[column], run);
    }
  }

 private:
  FE_INLINE bool is_scaled() const { return Ring::kIsPlain && is_scaled_; }

  // Lanes past the tile's last row add nothing to rows that are still to come.
  void put_transposed(const Finished tile, const Line columns) const {
    for (int64_t row = 0; row < tile.height; row += kLanes) {
      Real* result = wide_ + (tile.origin + tile.rows[row]) * kParts;
      const auto in_tile = lane_positions<V, kParts>() < repeat<V>(Real(tile.height - row));
      for (int64_t column = 0; column < columns.count; column += kLanes) {
        V square[kLanes];
        FE_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          const bool exists = i < most_tile_rows(kGeometry, Type) && row + i < tile.height;
          square[i] = exists ? read<V>(tile.values + (row + i) * tile.pitch + column * kParts)
                             : repeat<V>(Ring::template kZero<Real>);
        }
        transpose<kParts>(square);
        FE_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (column + i >= columns.count) break;
          Real* to = result + columns.offsets[column + i] * kParts;
          if (is_scaled())
            write(to, in_tile ? store_.scaled(square[i], to, !tile.adds) : read<V>(to));
          else
            write(to, tile.adds ? Ring::add(read<V>(to), square[i]) : square[i]);
        }
      }
    }
  }

  FE_INLINE int put_masked(const Finished& tile, int64_t column, int64_t offset, int64_t run) const {
    Real* result = wide_ + (tile.origin + offset) * kParts;
    const Real* from = tile.values + column * kParts;
    for (int64_t row = 0; row < tile.height; ++row, from += tile.pitch)
      copy_words(result + tile.rows[row] * kParts, from, run * kParts * sizeof(Real) / 4);
    return run;
  }

  // Stores the widest power of two of columns that the run allows, and returns it.
  template <int Count>
  FE_INLINE int put_piece(const Finished& tile, int64_t column, int64_t offset, int64_t run) const {
    if constexpr (Count > 1) {
      if (run < Count) return put_piece<Count / 2>(tile, column, offset, run);
    }
    using Piece = Vector<Real, Count * kParts>;
    Real* result = wide_ + (tile.origin + offset) * kParts;
    const Real* from = tile.values + column * kParts;
    if (is_scaled()) {
      for (int64_t row = 0; row < tile.height; ++row) {
        Real* to = result + tile.rows[row] * kParts;
        write(to, store_.scaled(read<Piece>(from + row * tile.pitch), to, !tile.adds));
      }
    } else if (tile.adds) {
      for (int64_t row = 0; row < tile.height; ++row) {
        Real* to = result + tile.rows[row] * kParts;
        write(to, Ring::add(read<Piece>(to), read<Piece>(from + row * tile.pitch)));
      }
    } else {
      for (int64_t row = 0; row < tile.height; ++row)
        write(result + tile.rows[row] * kParts, read<Piece>(from + row * tile.pitch));
    }
    return Count;
  }

  void convert(const Finished tile, const Line columns) const {
    for (int64_t column = 0; column < columns.count; column += kLanes) {
      const Real* values = tile.values + column * kParts;
      const int64_t lanes = std::min<int64_t>(kLanes, columns.count - column);
      const Targets rows = {tile.origin + columns.offsets[column], tile.rows};
      if (columns.runs[column] >= kLanes) {
        store_.vectors(values, tile.pitch, tile.height, rows);
      } else if (columns.runs[column] >= lanes) {
        store_.first_lanes(values, tile.pitch, tile.height, lanes, rows);
      } else {
        for (int64_t row = 0; row < tile.height; ++row)
          store_.elements(values + row * tile.pitch, lanes,
                          {tile.origin + tile.rows[row], columns.offsets + column});
      }
    }
  }

  const Store<Type> store_;
  const bool is_scaled_;
  Real* const wide_;  // the result, if it holds sums as the tiles do
};
