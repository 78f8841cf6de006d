// The pair of operations that a kernel sums and multiplies with, on numbers or on vectors of them.

struct Arithmetic {
  static constexpr bool kIsPlain = true;
  template <class Real>
  static constexpr Real kZero = 0;

  template <class V>
  static FE_INLINE V add(V a, V b) {
    return a + b;
  }
  template <class V>
  static FE_INLINE V multiply(V a, V b) {
    return a * b;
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
  static FE_INLINE V multiply(V a, V b) {
    return a + b;
  }
  template <class V>
  static FE_INLINE V multiply_add(V a, V b, V best) {
    return add(best, a + b);
  }
};

// The same on integers. The least or greatest value stands for infinity: it absorbs what is added to it, and
// a sum that leaves the type's range stops at its end.
template <bool Greatest>
struct WholeTropical {
  static constexpr bool kIsPlain = false;
  template <class T>
  static constexpr T kZero = Greatest ? std::numeric_limits<T>::min() : std::numeric_limits<T>::max();

  template <class V>
  static FE_INLINE V add(V a, V b) {
    return (Greatest ? a > b : a < b) ? a : b;
  }
  template <class V>
  static FE_INLINE V multiply(V a, V b) {
    if constexpr (std::is_integral_v<V>) {
      return multiply(repeat<Vector<V>>(a), repeat<Vector<V>>(b))[0];
    } else {
      using T = LaneOf<V>;
      const V least = repeat<V>(std::numeric_limits<T>::min()),
              most = repeat<V>(std::numeric_limits<T>::max());
      V sum = a + b;
      if constexpr (std::is_signed_v<T>) {
        sum = ((a ^ sum) & (b ^ sum)) < 0 ? (a < 0 ? least : most) : sum;
        return add(a, b) == (a ^ b ^ kZero<T>) ? repeat<V>(kZero<T>)
                                               : sum;  // if the worse of the two is the zero
      } else {
        return sum < a ? most : sum;
      }
    }
  }
};

// Logarithms, whose product is a sum. Loops that add many terms keep a RunningLog instead.
struct LogSpace {
  static constexpr bool kIsPlain = false;
  template <class Real>
  static constexpr Real kZero = -INFINITY;

  template <class V>
  static FE_INLINE V multiply(V a, V b) {
    return a + b;
  }
  template <class V>
  __attribute__((noinline)) static V add(V a, V b) {
    RunningLog<V> both;
    both.start(a);
    both.add(b);
    return RunningLog<V>::total(both.most, both.sum);
  }
};
