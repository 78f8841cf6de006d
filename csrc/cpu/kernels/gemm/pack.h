// Copies a block of an operand into the order that the GEMM tile reads, widening it on the way.

// Where consecutive indices of some dimensions lie in one tensor.
struct Line {
  int64_t* offsets;  // followed by one vector's worth of repeats of the last
  int32_t* runs;     // how many elements are contiguous from each index on
  int64_t count;
};

// Lists a range of the flat index over some dimensions, for the two tensors that have them.
class Table {
 public:
  Table(DimSpan dims, Side first, Side second, int64_t capacity, char* memory)
      : dims_(dims), sides_{first, second} {
    const int64_t padded = capacity + 2 * kPadding;
    for (int i = 0; i < 2; ++i) {
      lines_[i] = {reinterpret_cast<int64_t*>(memory) + i * padded,
                   reinterpret_cast<int32_t*>(memory + 16 * padded) + i * padded, 0};
    }
  }

  const Line& operator[](Side side) const { return lines_[side != sides_[0]]; }

  // What the listed offsets count from.
  int64_t origin(Side side) const { return shift_ * dims_[0].stride[side]; }

  // Returns whether the list is new. Along a single dimension, one list serves all ranges of a length.
  bool cover(int64_t start, int64_t count) {
    if (dims_.size() == 1) shift_ = std::exchange(start, 0);
    if (start == start_ && count == count_) return false;
    start_ = start;
    count_ = count;
    for (int i = 0; i < 2; ++i) fill(lines_[i], sides_[i], start, count);
    return true;
  }

  // Makes a last, partial vector whole by moving it back, so that some indices are listed twice.
  void move_back_last(int64_t lanes) {
    const int64_t last = count_ / lanes * lanes;
    for (Line& line : lines_) {
      std::memmove(line.offsets + last, line.offsets + count_ - lanes, lanes * sizeof(int64_t));
      line.count = last + lanes;
      finish(line);
    }
  }

 private:
  static constexpr int kPadding = 16;

  void fill(Line& line, Side side, int64_t start, int64_t count) const {
    int64_t index[Dims::kCapacity], offset = 0;
    for (size_t d = 0; d < dims_.size(); ++d) {
      index[d] = start % dims_[d].size;
      start /= dims_[d].size;
      offset += index[d] * dims_[d].stride[side];
    }
    int64_t* __restrict offsets = line.offsets;
    const int64_t stride = dims_[0].stride[side];
    for (int64_t at = 0; at < count;) {
      const int64_t length = std::min(count - at, dims_[0].size - index[0]);
      for (int64_t i = 0; i < length; ++i) offsets[at + i] = offset + i * stride;
      at += length;
      offset -= index[0] * stride;
      index[0] = 0;
      for (size_t d = 1; d < dims_.size(); ++d) {
        offset += dims_[d].stride[side];
        if (++index[d] < dims_[d].size) break;
        offset -= index[d] * dims_[d].stride[side];
        index[d] = 0;
      }
    }
    line.count = count;
    finish(line, stride == 1);
  }

  static void finish(const Line line, bool may_run = true) {
    int64_t* __restrict offsets = line.offsets;
    int32_t* __restrict runs = line.runs;
    const int64_t count = line.count;
    std::fill_n(offsets + count, kPadding, offsets[count - 1]);
    if (!may_run) return void(std::fill_n(runs, count, 1));
    int32_t run = 0;
    for (int64_t i = count - 1; i >= 0; --i) runs[i] = run = offsets[i + 1] == offsets[i] + 1 ? run + 1 : 1;
  }

  DimSpan dims_;
  Side sides_[2];
  Line lines_[2];
  int64_t start_ = -1, count_ = 0, shift_ = 0;
};

// Vector v of row r goes to  to + r * row_pitch + v / tile_vectors * panel_pitch + v % tile_vectors * width.
template <class Real>
struct Packing {
  Real* to;
  int64_t row_pitch, panel_pitch;
  // A complex right operand: each vector b is followed, one tile width on, by i * b.
  bool twinned;
  std::array<bool, 2> conjugated;
};

template <Element Type>
class Packer {
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;
  using V = typename E::V;
  static constexpr int kLanes = E::kLanes, kTileVectors = kGeometry.tile_vectors;

 public:
  static void pack(const void* operand, int64_t origin, const Line& rows, const Line& columns,
                   const Packing<Real>& packing) {
    const Item* from = static_cast<const Item*>(operand) + origin;
    if (has_vectors(columns)) return by_rows(from, rows, columns, packing);
    by_columns(from, rows, columns, packing);
  }

  static FE_INLINE bool has_vectors(const Line& columns) {
    const int64_t second_run = std::min<int64_t>(columns.runs[0], columns.count - 1);
    return std::max(columns.runs[0], columns.runs[second_run]) >= kLanes;
  }

  static FE_INLINE V fetch(const Item* row, const Item* ahead, const Line& columns, int64_t column) {
    __builtin_prefetch(ahead + columns.offsets[column]);
    return columns.runs[column] >= kLanes ? E::load(row + columns.offsets[column])
                                          : E::gather(row, columns.offsets + column);
  }

  // Does in one pass what by_rows and narrow_right do in two.
  static void pack_pairs(const Item* from, const Line rows, const Line columns, const Packing<Real> packing) {
    const int64_t words = ceil_div(rows.count, 2);
    for (int64_t word = 0; word < words; ++word) {
      const int64_t *first = rows.offsets + word, *second = first + words;
      for (int64_t column = 0; column < columns.count; column += kLanes) {
        Words pair = in_word<Type, 2>(fetch(from + *first, from + first[kRowsAhead], columns, column), 0);
        if (words + word < rows.count)
          pair |= in_word<Type, 2>(fetch(from + *second, from + second[kRowsAhead], columns, column), 1);
        write(place(packing, column / kLanes) + word * packing.row_pitch, pair);
      }
    }
  }

 private:
  static constexpr int kLineItems = kLineBytes / sizeof(Item);
  static constexpr int kRowsAhead = 4;

  static FE_INLINE Real* place(const Packing<Real>& packing, uint64_t vector) {
    return packing.to + vector / kTileVectors * packing.panel_pitch + vector % kTileVectors * kWidth<Real>;
  }

  static FE_INLINE void put(const Packing<Real>& packing, Real* to, V v) {
    if constexpr (E::kParts == 2) {
      if (packing.twinned) {
        if (packing.conjugated[kRight]) v = conjugate(v);
        write(to + kTileVectors * kWidth<Real>, times_i(packing.conjugated[kLeft] ? -v : v));
      }
    }
    write(to, v);
  }

  static void by_rows(const Item* from, const Line rows, const Line columns, const Packing<Real> packing) {
    for (int64_t row = 0; row < rows.count; ++row) {
      const Item *source = from + rows.offsets[row], *ahead = from + rows.offsets[row + kRowsAhead];
      for (int64_t column = 0; column < columns.count; column += kLanes) {
        const V v = fetch(source, ahead, columns, column);
        put(packing, place(packing, column / kLanes) + row * packing.row_pitch, v);
      }
    }
  }

  static void by_columns(const Item* from, const Line rows, const Line columns, const Packing<Real> packing) {
    for (int64_t column = 0; column < columns.count; column += kLanes) {
      const int64_t* offsets = columns.offsets + column;
      const int64_t* ahead = column + kLanes < columns.count ? offsets + kLanes : offsets;
      Real* to = place(packing, column / kLanes);
      for (int64_t row = 0; row < rows.count;) {
        // The last square of a contiguous run moves back to fit.
        const int64_t first = std::min(row, row + rows.runs[row] - kLanes);
        if (first < 0 || rows.runs[first] < kLanes) {
          put(packing, to + row * packing.row_pitch, E::gather(from + rows.offsets[row], offsets));
          ++row;
          continue;
        }
        const Item* source = from + rows.offsets[first];
        V square[kLanes];
        FE_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = E::load(source + offsets[i]);
        if (row % kLineItems < kLanes) {
          FE_UNROLL
          for (int i = 0; i < kLanes; ++i) prefetch_to_l2(source + ahead[i]);
        }
        transpose<E::kParts>(square);
        FE_UNROLL
        for (int i = 0; i < kLanes; ++i) put(packing, to + (first + i) * packing.row_pitch, square[i]);
        row = first + kLanes;
      }
    }
  }
};
