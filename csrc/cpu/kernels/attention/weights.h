// Pairs of bfloat16, and the exponential of a score.

// Both rounded to bfloat16.
template <class V>
FE_INLINE V as_pair(V first, V second) {
  return bits<V>((bits<Words>(first) + 0x8000) >> 16 | ((bits<Words>(second) + 0x8000) & 0xffff0000));
}

// Rows 2n and 2n + 1 become row n.
template <class Real>
void pair_rows(Block<Real> block, int64_t rows, int64_t columns) {
  using V = Vector<Real>;
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t column = 0; column < columns; column += kWidth<Real>) {
      const V second = row + 1 < rows ? read<V>(block.row(row + 1) + column) : V{};
      write(block.row(row / 2) + column, as_pair(read<V>(block.row(row) + column), second));
    }
  }
}

// Columns 2n and 2n + 1 become column n. The numbers came from bfloat16.
template <class Real>
void pair_columns(Block<Real> from, int64_t rows, int64_t columns, Block<Real> to) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kWidth<Real>)
      store_low_bits(reinterpret_cast<uint16_t*>(to.row(row)) + column,
                     read<Vector<int32_t>>(from.row(row) + column) >> 16);
  }
}

// e^(x * unit), for a product that is at most about 0.
template <class V, class Real>
FE_INLINE V weight_of(V x, Real unit) {
#if FE_X86_BITS == 512
  if constexpr (std::is_same_v<Real, float>) {
    // A fit to 2^fraction, within 1e-7. What would be subnormal is 0.
    const V power = x * (unit * 1.44269504f);
    const V fraction = _mm512_maskz_reduce_ps(0xffff, power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    V series = repeat<V>(0.00186713052f);
    FE_UNROLL
    for (float coefficient : {0.00901702885f, 0.0557999127f, 0.240164444f, 0.693151295f, 1.0f})
      series = series * fraction + coefficient;
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(power, repeat<V>(-125.0f), _CMP_NLT_UQ), series, power);
  }
#endif
  return exponential(x * unit);
}

template <class V>
FE_INLINE V greater_of(V a, V b) {
  return a > b ? a : b;
}
