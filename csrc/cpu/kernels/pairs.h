// Pairs of bfloat16 in the words of a block, which one instruction multiplies and adds.

// Both rounded to bfloat16.
template <class V>
FE_INLINE V as_pair(V first, V second) {
  return bits<V>((bits<Words>(first) + 0x8000) >> 16 | ((bits<Words>(second) + 0x8000) & 0xffff0000));
}

// Rows 2n and 2n + 1 become row n.
template <class Real>
void pair_rows(Block<Real> from, int64_t rows, int64_t columns, Block<Real> to) {
  using V = Vector<Real>;
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t column = 0; column < columns; column += kWidth<Real>) {
      const V second = row + 1 < rows ? read<V>(from.row(row + 1) + column) : V{};
      write(to.row(row / 2) + column, as_pair(read<V>(from.row(row) + column), second));
    }
  }
}

// Columns 2n and 2n + 1 become column n.
template <class Real>
void pair_columns(Block<Real> from, int64_t rows, int64_t columns, Block<Real> to) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kWidth<Real>)
      store_low_bits(reinterpret_cast<uint16_t*>(to.row(row)) + column,
                     bits<Vector<int32_t>>((read<Words>(from.row(row) + column) + 0x8000) >> 16));
  }
}
