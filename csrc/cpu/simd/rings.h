// The pair of operations that a kernel sums and multiplies with, on numbers or on vectors of them.

struct Arithmetic {
  template <class V>
  static FE_INLINE V add(V a, V b) {
    return a + b;
  }
  // Left to itself, the compiler fuses some scalar products of an unrolled loop and not others. An output
  // that two blocks share would then depend on which thread stored it last.
  template <class V>
  static FE_INLINE V multiply_add(V a, V b, V addend) {
#if FE_X86_BITS > 0 || defined(__aarch64__)
    if constexpr (std::is_same_v<V, float>) return __builtin_fmaf(a, b, addend);
    if constexpr (std::is_same_v<V, double>) return __builtin_fma(a, b, addend);
#endif
    return addend + a * b;
  }
};

// For bools: a count of true terms could wrap to 0.
struct Logic {
  template <class V>
  static FE_INLINE V add(V a, V b) {
    return a | b;
  }
  template <class V>
  static FE_INLINE V multiply_add(V a, V b, V addend) {
    return addend | a * b;
  }
};
