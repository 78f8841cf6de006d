// The exponential and the logarithm, of numbers or of vectors of them, to about two units in the last place.

template <class V>
struct Floating {
  static auto first_lane(V v) {
    if constexpr (std::is_arithmetic_v<V>)
      return v;
    else
      return v[0];
  }
  using Real = decltype(first_lane(V{}));
  static constexpr bool kIsSingle = sizeof(Real) == 4;
  using Word = std::conditional_t<kIsSingle, uint32_t, uint64_t>;
  using Bits = Vector<Word, sizeof(V) / sizeof(Real)>;

  static constexpr int kFractionBits = kIsSingle ? 23 : 52;
  static constexpr int kExponentOfOne = kIsSingle ? 127 : 1023;
  // Adding this rounds a small number to a whole one, which then stands in the lowest bits.
  static constexpr Real kRounder = 3 * Real(Word(1) << (kFractionBits - 1));
  // The first part has so few bits that its product with an exponent is exact.
  static constexpr Real kLn2High = 0.693359375, kLn2Low = -2.12194440054690582767878e-4;
};

constexpr double inverse_factorial(int n) { return n == 0 ? 1 : inverse_factorial(n - 1) / n; }

template <int Degree, int From = 0, class V>
FE_INLINE V exponential_series(V x) {
  constexpr typename Floating<V>::Real kCoefficient = inverse_factorial(From);
  if constexpr (From == Degree)
    return repeat<V>(kCoefficient);
  else
    return exponential_series<Degree, From + 1>(x) * x + kCoefficient;
}

// e^x * 2^Scale, for x <= 0 or NaN. What would be subnormal is 0.
template <int Scale = 0, class V>
FE_INLINE V exponential(V given) {
  using F = Floating<V>;
  using Real = typename F::Real;
  constexpr Real kLowest = (2 - F::kExponentOfOne - Scale) * 0.6931471805599453;
  const V x = given < kLowest ? repeat<V>(kLowest) : given;
  const V rounded = x * Real(1.4426950408889634) + F::kRounder;
  const V halvings = rounded - F::kRounder;
  const V rest = (x - halvings * F::kLn2High) - halvings * F::kLn2Low;
  const V power =
      bits<V>((bits<typename F::Bits>(rounded) + (F::kExponentOfOne + Scale)) << F::kFractionBits);
  const V series = exponential_series<F::kIsSingle ? 7 : 13>(rest);
  return given < kLowest ? V{} : series * power;
}

// log(x / 2^Scale), for a positive, normal x or NaN.
template <int Scale = 0, class V>
FE_INLINE V logarithm(V x) {
  using F = Floating<V>;
  using Real = typename F::Real;
  using Word = typename F::Word;
  constexpr Word kLeastFraction = std::bit_cast<Word>(Real(0.7071067811865476));
  const auto word = bits<typename F::Bits>(x) + (std::bit_cast<Word>(Real(1)) - kLeastFraction);
  const V fraction = bits<V>((word & ((Word(1) << F::kFractionBits) - 1)) + kLeastFraction);
  const V exponent = bits<V>(word >> F::kFractionBits | std::bit_cast<Word>(F::kRounder)) -
                     (F::kRounder + F::kExponentOfOne + Scale);
  // log(f) = 2 atanh((f - 1) / (f + 1))
  const V z = (fraction - 1) / (fraction + 1), square = z * z;
  V series = {};
  FE_UNROLL
  for (int power = F::kIsSingle ? 9 : 21; power > 0; power -= 2) series = series * square + Real(2) / power;
  const V value = exponent * F::kLn2High + (exponent * F::kLn2Low + series * z);
  return x != x ? x : value;
}

// A log-sum-exp as it grows: the greatest term so far, and the sum of the exponentials in units of that
// one's.
template <class V>
struct RunningLog {
  V most, sum;

  FE_INLINE void start(V first) {
    most = first;
    sum = V{} + 1;
  }
  FE_INLINE void add(V term) {
    const auto leads = term > most;
    const V gap = leads ? most - term : term - most;
    const V ratio = exponential(term == most ? V{} : gap);  // two equal infinities have no difference
    sum = leads ? sum * ratio + 1 : sum + ratio;
    most = leads ? term : most;
  }
  __attribute__((noinline)) static V total(V most, V sum) { return most + logarithm(sum); }
};
