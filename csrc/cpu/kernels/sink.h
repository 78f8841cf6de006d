// Writes finished sums to a result of any type and any strides: the general, slower way out.
#pragma once

template <Element Wide>
class Sink {
  using Real = typename Format<Wide>::Real;
  static constexpr int kParts = Format<Wide>::kParts;

 public:
  explicit Sink(const Job& job)
      : result_(job.result),
        repeats_(job.types.repeats),
        scatter_(with_element<Scatter>(job.types.element[kResult])) {}

  void rescale(Real* values, int64_t count) const {
    if (repeats_.once()) return;
    const Real factor = std::is_integral_v<Real> ? Real(repeats_.wrapped) : Real(repeats_.count);
    for (int64_t i = 0; i < count * kParts; ++i) values[i] *= factor;
  }

  // Element i goes to base + offsets[i * pitch].
  void scatter(const Real* values, int64_t count, int64_t base, const int64_t* offsets,
               int64_t pitch = 1) const {
    scatter_(values, count, result_, base, offsets, pitch);
  }

 private:
  template <Element Type>
  struct Scatter {
    using To = Elements<Type>;
    static auto run() { return &store; }
    static void store(const Real* values, int64_t count, void* result, int64_t base, const int64_t* offsets,
                      int64_t pitch) {
      auto* to = static_cast<typename To::Item*>(result) + base;
      for (int64_t i = 0; i < count; ++i) {
        for (int part = 0; part < To::kParts; ++part) {
          const Real value = part < kParts ? values[i * kParts + part] : 0;
          to[offsets[i * pitch]].part[part] = To::narrow(static_cast<typename To::Real>(value));
        }
      }
    }
  };

  void* result_;
  Repeats repeats_;
  void (*scatter_)(const Real*, int64_t, void*, int64_t, const int64_t*, int64_t);
};
