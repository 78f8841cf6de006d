// AVX-512 BF16 multiplies two terms in each lane, so a packed block of bfloat16 is narrowed again, in place,
// to two neighbouring terms a word. An odd last term is paired with zero.

constexpr bool kHasPairs = kGeometry.vector_bytes == kAvx512Geometry.vector_bytes;

FE_INLINE Vector<float> add_pair_products(Vector<float> sum, Vector<float> a, Vector<float> b) {
#if FE_X86_BITS == 512
  // As an intrinsic, it would need a target that not every AVX-512 processor has.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  const auto first = [](Vector<float> v) { return bits<Vector<float> >(bits<Words>(v) << 16); };
  const auto second = [](Vector<float> v) { return bits<Vector<float> >(bits<Words>(v) & 0xffff0000); };
  return sum + second(a) * second(b) + first(a) * first(b);
#endif
}

// A row of the left operand, whose terms are adjacent.
inline void pair_along(float* row, int64_t terms) {
  auto* halves = reinterpret_cast<uint16_t*>(row);
  for (int64_t term = 0; term < terms; term += kWidth<float>)
    write(halves + term, __builtin_convertvector(read<Words>(row + term) >> 16, HalfWords));
  halves[terms] = 0;
}

// A panel of the right operand, which has a row for each term.
inline void pair_across(float* panel, int64_t terms) {
  constexpr int64_t kPitch = kGeometry.tile_vectors * kWidth<float>;
  for (int64_t term = 0; term < terms; term += 2) {
    FE_UNROLL
    for (int at = 0; at < kPitch; at += kWidth<float>) {
      const float* from = panel + term * kPitch + at;
      const Words second = term + 1 < terms ? read<Words>(from + kPitch) : Words{};
      write(panel + term / 2 * kPitch + at, read<Words>(from) >> 16 | second);
    }
  }
}
