// The sums of a small matrix product, in registers. `gemm`, `few rows` and `small matrices` all multiply with
// this, and differ in the loops around it. A complex row is two rows here, one for each part of its factors.
//
//                   vector(0)  vector(1)
//     factor(0)     sum[0][0]  sum[0][1]
//     factor(1)     sum[1][0]  sum[1][1]

template <class V, int Rows, int Vectors>
struct TileSums {
  // Loads each vector and each factor once. multiply_add(factor, vector, sum) gives the new sum.
  template <class Vector, class Factor, class MultiplyAdd>
  FE_INLINE void add_term(const Vector& vector, const Factor& factor, const MultiplyAdd& multiply_add) {
    V loaded[Vectors];
    FE_UNROLL
    for (int v = 0; v < Vectors; ++v) loaded[v] = vector(v);
    FE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const V repeated = repeat<V>(factor(row));
      FE_UNROLL
      for (int v = 0; v < Vectors; ++v) sum[row][v] = multiply_add(repeated, loaded[v], sum[row][v]);
    }
  }

  // Of a row of numbers that have this many parts.
  template <int Parts>
  FE_INLINE V total(int row, int v) const {
    if constexpr (Parts == 2) return sum[2 * row][v] + times_i(sum[2 * row + 1][v]);
    return sum[row][v];
  }

  V sum[Rows][Vectors];
};

// Each word of `a` and `b` holds two terms. Assembly, since as an intrinsic this would need a target that not
// every AVX-512 processor has.
FE_INLINE Vector<float> add_bfloat16_pairs(Vector<float> sum, Vector<float> a, Vector<float> b) {
#if FE_X86_BITS == 512
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  const auto first = [](Vector<float> v) { return bits<Vector<float> >(bits<Words>(v) << 16); };
  const auto second = [](Vector<float> v) { return bits<Vector<float> >(bits<Words>(v) & 0xffff0000); };
  return sum + second(a) * second(b) + first(a) * first(b);
#endif
}
