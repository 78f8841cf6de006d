// The way from finished sums to the result, which may have any type and any strides. Whatever has to be
// done to a sum on that way is done here; only if nothing has to may a kernel write from its registers.

// Offsets in the result.
struct Targets {
  int64_t base;
  const int64_t* offsets;
  int64_t pitch = 1;

  FE_INLINE int64_t operator[](int64_t i) const { return base + offsets[i * pitch]; }
};

template <Element Wide>
struct Scatter {
  using Real = typename Format<Wide>::Real;
  static constexpr int kParts = Format<Wide>::kParts;

  template <Element Type>
  struct To {
    using E = Elements<Type>;
    static auto run() { return &store; }
    // Targets come apart, to travel in registers.
    static void store(const Real* sums, int64_t count, Real factor, void* first, const int64_t* offsets,
                      int64_t pitch) {
      for (int64_t i = 0; i < count; ++i) {
        for (int part = 0; part < E::kParts; ++part) {
          const Real value = part < kParts ? sums[i * kParts + part] * factor : 0;
          static_cast<typename E::Item*>(first)[offsets[i * pitch]].part[part] =
              E::narrow(static_cast<typename E::Real>(value));
        }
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
  explicit Store(const Job& job)
      : result_(job.result),
        type_(job.types.element[kResult]),
        is_plain_(job.types.repeats.once()),
        factor_(std::is_integral_v<Real> ? Real(job.types.repeats.wrapped) : Real(job.types.repeats.count)),
        scatter_(with_element<Scatter<kWide>::template To>(type_)) {}

  // The result, if it has this type and takes sums as they are.
  template <Element As>
  typename Elements<As>::Item* direct() const {
    return is_plain_ && type_ == As ? static_cast<typename Elements<As>::Item*>(result_) : nullptr;
  }

  // Vector i, at sums + i * pitch, is contiguous in the result from targets[i] on.
  FE_INLINE void vectors(const Real* sums, int64_t pitch, int64_t count, const Targets& targets) const {
    if (type_ == Type) return vectors_as<Type>(sums, pitch, count, targets);
    if (type_ == kWide) return vectors_as<kWide>(sums, pitch, count, targets);
    static constexpr int64_t kInOrder[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (int64_t i = 0; i < count; ++i) elements(sums + i * pitch, Wide::kLanes, {targets[i], kInOrder});
  }

  FE_INLINE void elements(const Real* sums, int64_t count, const Targets& targets) const {
    scatter_(sums, count, factor_, static_cast<char*>(result_) + targets.base * bytes_, targets.offsets,
             targets.pitch);
  }

 private:
  template <Element As>
  FE_INLINE void vectors_as(const Real* sums, int64_t pitch, int64_t count, const Targets targets) const {
    auto* const result = static_cast<typename Elements<As>::Item*>(result_);
    const bool is_plain = is_plain_;
    const Real factor = factor_;
    for (int64_t i = 0; i < count; ++i) {
      const V sum = read<V>(sums + i * pitch);
      Elements<As>::store(result + targets[i], is_plain ? sum : sum * factor);
    }
  }

  void* result_;
  Element type_;
  int64_t bytes_ = bytes_of(type_);
  bool is_plain_;
  Real factor_;
  void (*scatter_)(const Real*, int64_t, Real, void*, const int64_t*, int64_t);
};
