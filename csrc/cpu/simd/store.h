// The way from finished sums to the result, which may have any type and any strides. Whatever has to be
// done to a sum on that way is done here; a kernel that writes from its registers takes its factors from
// here.

// Offsets in the result.
struct Targets {
  int64_t base;
  const int64_t* offsets;
  int64_t pitch = 1;

  FE_INLINE int64_t operator[](int64_t i) const { return base + offsets[i * pitch]; }
};

constexpr int64_t kInOrder[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// What a sum and the result's old value are multiplied by.
template <Element Wide>
struct Factors {
  using Real = typename Format<Wide>::Real;

  struct Factor {
    FE_INLINE Factor(std::complex<double> value, int64_t whole)
        : real(std::is_integral_v<Real> ? Real(whole) : Real(value.real())),
          imaginary(is_complex(Wide) ? value.imag() : 0) {}
    template <class V>
    FE_INLINE V times(V v) const {
      if constexpr (is_complex(Wide)) {
        if (imaginary != 0) return v * real + times_i(v) * imaginary;
      }
      return v * real;
    }
    Real real, imaginary;
  };

  // In a semiring, only log space has repeats, and they add to the result.
  FE_INLINE Factors(const StepTypes& types, const Scaling& scaling)
      : Factors(types.semiring == Semiring::Plain ? types.repeats : Repeats(), scaling) {
    if (types.semiring != Semiring::Plain && !types.repeats.once()) offset = std::log(types.repeats.count);
    if (types.adds_to_zero && !types.scaled) offset = 0;
  }

  Factor alpha, beta;
  bool reads, are_real;
  Real offset = -Real(0);  // which changes no number, nor its sign

 private:
  FE_INLINE Factors(const Repeats& repeats, const Scaling& scaling)
      : alpha(scaling.alpha * repeats.count, scaling.whole_alpha * repeats.wrapped),
        beta(scaling.beta, scaling.whole_beta),
        reads(beta.real != 0 || beta.imaginary != 0),
        are_real(alpha.imaginary == 0 && beta.imaginary == 0) {}
};

template <Element Wide>
struct Scatter {
  using Real = typename Format<Wide>::Real;
  using One = typename Elements<Wide>::One;
  static constexpr int kParts = Format<Wide>::kParts;

  template <Element Type>
  struct To {
    using E = Elements<Type>;
    // Only a step that computes in its result's own type is scaled. The others convert.
    static auto run(bool scaled) {
      if constexpr (accumulator_of(Type) == Wide) {
        if (scaled) return &store<true>;
      }
      return &store<false>;
    }

    // Targets come apart, to travel in registers.
    template <bool Scaled>
    static void store(const Real* sums, int64_t count, const Factors<Wide>& given, void* first,
                      const int64_t* offsets, int64_t pitch) {
      const Real repeats = given.alpha.real, offset = given.offset;
      for (int64_t i = 0; i < count; ++i, sums += kParts) {
        auto* to = static_cast<typename E::Item*>(first) + offsets[i * pitch];
        Real value[kParts];
        if constexpr (Scaled) {
          const One scaled = given.alpha.times(read<One>(sums));
          write(value, given.reads ? scaled + given.beta.times(E::load_one(to)) : scaled);
        } else {
          for (int part = 0; part < kParts; ++part) value[part] = sums[part] * repeats + offset;
        }
        for (int part = 0; part < E::kParts; ++part)
          to->part[part] = E::narrow(static_cast<typename E::Real>(part < kParts ? value[part] : 0));
      }
    }
  };
};

template <Element Type>
class Store {
  static constexpr Element kWide = accumulator_of(Type);
  using Wide = Elements<kWide>;
  using Real = typename Wide::Real;
  using V = typename Wide::V;

 public:
  FE_INLINE explicit Store(const Job& job)
      : result_(job.result),
        type_(job.types.element[kResult]),
        is_plain_(job.types.repeats.once() && !job.scaling),
        factors_(job.types, job.scaling ? *job.scaling : Scaling()),
        scatter_(with_element<Scatter<kWide>::template To>(type_, job.scaling != nullptr)) {}

  // The result, if it has this type and takes sums as they are.
  template <Element As>
  typename Elements<As>::Item* direct() const {
    return is_plain_ && type_ == As ? static_cast<typename Elements<As>::Item*>(result_) : nullptr;
  }

  const Factors<kWide>& factors() const { return factors_; }

  // Vector i, at sums + i * pitch, is contiguous in the result from targets[i] on.
  FE_INLINE void vectors(const Real* sums, int64_t pitch, int64_t count, const Targets& targets) const {
    if (type_ == Type) return vectors_as<Type>(sums, pitch, count, targets);
    if (type_ == kWide) return vectors_as<kWide>(sums, pitch, count, targets);
    if constexpr (Type == Element::F32) {
      if (is_half(type_)) return vectors_as_halves(sums, pitch, count, targets);
    }
    for (int64_t i = 0; i < count; ++i) elements(sums + i * pitch, Wide::kLanes, {targets[i], kInOrder});
  }

  // The same for only the first lanes of each.
  void first_lanes(const Real* sums, int64_t pitch, int64_t count, int64_t lanes,
                   const Targets targets) const {
    if constexpr (kWide == Element::F32 && kHasMasks) {
      if (is_plain_ && type_ == Element::F16)
        return first_halves<Element::F16>(sums, pitch, count, lanes, targets);
      if (is_plain_ && type_ == Element::BF16)
        return first_halves<Element::BF16>(sums, pitch, count, lanes, targets);
    }
    for (int64_t i = 0; i < count; ++i) elements(sums + i * pitch, lanes, {targets[i], kInOrder});
  }

  FE_INLINE void elements(const Real* sums, int64_t count, const Targets& targets) const {
    scatter_(sums, count, factors_, static_cast<char*>(result_) + targets.base * bytes_, targets.offsets,
             targets.pitch);
  }

  // For a kernel that adds a sum to a wide result part by part: what `old` becomes with one more part.
  template <class Piece>
  FE_INLINE Piece scaled(Piece part, const Real* old, bool is_first) const {
    const Piece product = factors_.alpha.times(part);
    if (!is_first) return product + read<Piece>(old);
    return factors_.reads ? product + factors_.beta.times(read<Piece>(old)) : product;
  }

 private:
  template <Element As>
  FE_INLINE void vectors_as(const Real* sums, int64_t pitch, int64_t count, const Targets targets) const {
    using E = Elements<As>;
    auto* const result = static_cast<typename E::Item*>(result_);
    if (is_plain_) {
      for (int64_t i = 0; i < count; ++i) E::store(result + targets[i], read<V>(sums + i * pitch));
      return;
    }
    const Factors<kWide> factors = factors_;
    for (int64_t i = 0; i < count; ++i) {
      const V product = factors.alpha.times(read<V>(sums + i * pitch)) + factors.offset;
      E::store(result + targets[i],
               factors.reads ? product + factors.beta.times(E::load(result + targets[i])) : product);
    }
  }

  template <Element As>
  FE_INLINE void first_halves(const Real* sums, int64_t pitch, int64_t count, int64_t lanes,
                              const Targets targets) const {
    const FirstElements<As> narrow(lanes);
    auto* const result = static_cast<typename Elements<As>::Item*>(result_);
    for (int64_t i = 0; i < count; ++i)
      narrow.store(result + targets[i], narrow.words.template read<V>(sums + i * pitch));
  }

  // Not inlined, since few steps in float32 end in 16 bits.
  [[gnu::noinline]] void vectors_as_halves(const Real* sums, int64_t pitch, int64_t count,
                                           const Targets targets) const {
    if (type_ == Element::F16) return vectors_as<Element::F16>(sums, pitch, count, targets);
    vectors_as<Element::BF16>(sums, pitch, count, targets);
  }

  void* result_;
  Element type_;
  int64_t bytes_ = bytes_of(type_);
  bool is_plain_;
  Factors<kWide> factors_;
  void (*scatter_)(const Real*, int64_t, const Factors<kWide>&, void*, const int64_t*, int64_t);
};
