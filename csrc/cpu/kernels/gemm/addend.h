// Brings an addend to the tiles, widened and in their order. It varies along the columns or along the rows,
// and never along both.

template <Element Type>
class AddendPacker {
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;
  static constexpr int kParts = E::kParts, kLanes = E::kLanes;

 public:
  AddendPacker(const GemmPlan& plan, const Job& job)
      : plan_(plan),
        addend_(static_cast<const Item*>(job.addend)),
        packed_(reinterpret_cast<Real*>(job.scratch + plan.scratch.addend)) {}

  // `listed` is more than `count` if the last vector has moved back.
  void begin_block(int64_t origin, int64_t first_column, int64_t count, int64_t listed) {
    matrix_ = addend_ + origin;
    if (plan_.addend_by_rows || (matrix_ == packed_matrix_ && first_column == packed_column_)) return;
    packed_matrix_ = matrix_;
    packed_column_ = first_column;
    int64_t column = 0;
    if (const int64_t stride = plan_.columns[0].addend_stride;
        plan_.columns.size() == 1 && (stride == 0 || stride == 1)) {
      for (; column + kLanes <= count; column += kLanes)
        write(packed_ + column * kParts,
              stride == 0 ? E::broadcast(matrix_) : E::load(matrix_ + first_column + column));
    }
    for (; column < count; ++column)
      write(packed_ + column * kParts,
            E::load_one(matrix_ + offset_in_addend(plan_.columns, first_column + column)));
    if (listed > count)
      write(packed_ + (listed - kLanes) * kParts, read<Vector<Real>>(packed_ + (count - kLanes) * kParts));
    else
      write(packed_ + count * kParts, Vector<Real>{});  // so that lanes past the end raise no flag
  }

  FE_INLINE void begin_strip(int64_t first_row, int64_t height) {
    for (int64_t row = 0; row < height && plan_.addend_by_rows; ++row)
      write(packed_ + row * kWidth<Real>,
            E::broadcast(matrix_ + offset_in_addend(plan_.rows, first_row + row)));
  }

  FE_INLINE TileAddend<Real> for_tile(int64_t column) const {
    if (plan_.addend_by_rows) return {packed_, kWidth<Real>, 0};
    return {packed_ + column * kParts, 0, kWidth<Real>};
  }

 private:
  const GemmPlan& plan_;
  const Item *const addend_, *matrix_ = nullptr, *packed_matrix_ = nullptr;
  Real* const packed_;
  int64_t packed_column_ = 0;
};
