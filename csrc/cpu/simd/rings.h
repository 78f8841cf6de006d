// The pair of operations that a kernel sums and multiplies with, on numbers or on vectors of them.

struct Arithmetic {
  static constexpr bool kIsPlain = true;
  template <class Real>
  static constexpr Real kZero = 0;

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
struct Logic : Arithmetic {
  template <class V>
  static FE_INLINE V add(V a, V b) {
    return a | b;
  }
  template <class V>
  static FE_INLINE V multiply_add(V a, V b, V addend) {
    return addend | (a & b);
  }
};

template <bool Greatest>
struct Tropical {
  static constexpr bool kIsPlain = false;
  template <class Real>
  static constexpr Real kZero = Greatest ? -INFINITY : INFINITY;

  // A NaN wins, as in torch.amax. A comparison's true is all ones, which is one.
  template <class V>
  static FE_INLINE V add(V best, V term) {
    const V better = (Greatest ? term > best : term < best) ? term : best;
    if constexpr (std::is_floating_point_v<V>)
      return term != term ? term : better;
    else
      return bits<V>(bits<decltype(term != term)>(better) | (term != term));
  }
  template <class V>
  static FE_INLINE V multiply_add(V a, V b, V best) {
    return add(best, a + b);
  }
};

// Logarithms, whose product is a sum. Loops that add many terms keep a RunningLog instead.
struct LogSpace {
  static constexpr bool kIsPlain = false;
  template <class Real>
  static constexpr Real kZero = -INFINITY;

  template <class V>
  __attribute__((noinline)) static V add(V a, V b) {
    RunningLog<V> both;
    both.start(a);
    both.add(b);
    return RunningLog<V>::total(both.most, both.sum);
  }
};
