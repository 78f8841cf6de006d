// Converts an operand to the type that a step computes in, a run of elements at a time.
#ifdef FE_SET  // the loops

template <Element Type, bool Unsigned>
struct Source : Format<Type> {};
template <Element Type>
  requires(Type >= Element::I16 && Type <= Element::I64)
struct Source<Type, true> {
  using Stored = std::make_unsigned_t<typename Format<Type>::Stored>;
  using Real = std::conditional_t<Type == Element::I16, int32_t, Stored>;
  static constexpr int kParts = 1;
  static FE_INLINE Real widen(Stored x) { return x; }
  static FE_INLINE Vector<Real> load(const Stored* from) { return PlainFormat<Stored, Real>::load(from); }
};

// One vector of the operand. It may be two of the result, or half of one, and GCC would pass a vector that is
// wider than a register through memory.
template <class From, class To>
FE_INLINE void convert_vector(const typename From::Stored* from, typename To::Stored* to) {
  using Loaded = typename From::Real;
  using Real = typename To::Real;
  constexpr int kAtOnce = std::min(kWidth<Loaded>, kWidth<Real>);
  const Vector<Loaded> loaded = From::load(from);
  FE_UNROLL
  for (int i = 0; i < kWidth<Loaded>; i += kAtOnce) {
    const auto part = read<Vector<Loaded, kAtOnce>>(reinterpret_cast<const Loaded*>(&loaded) + i);
    const auto converted = __builtin_convertvector(part, Vector<Real, kAtOnce>);
    if constexpr (kAtOnce == kWidth<Real>) {
      To::store(to + i, converted);
    } else {
      FE_UNROLL
      for (int lane = 0; lane < kAtOnce; ++lane) to[lane] = To::narrow(converted[lane]);
    }
  }
}

template <class From, Element Type>
void convert_run(const void* source, int64_t from_stride, void* target, int64_t to_stride, int64_t count) {
  using To = Format<Type>;
  using Real = typename To::Real;
  const auto* from = static_cast<const typename From::Stored*>(source);
  auto* to = static_cast<typename To::Stored*>(target);
  if constexpr (From::kParts == To::kParts) {
    constexpr int64_t kStep = kWidth<typename From::Real>;
    for (; from_stride == 1 && to_stride == 1 && count * To::kParts >= kStep; count -= kStep / To::kParts) {
      convert_vector<From, To>(from, to);
      from += kStep;
      to += kStep;
    }
  }
  for (; count > 0; --count, from += from_stride * From::kParts, to += to_stride * To::kParts) {
    for (int part = 0; part < To::kParts; ++part)
      to[part] = To::narrow(part < From::kParts ? Real(From::widen(from[part])) : 0);
  }
}

template <Element From, bool Unsigned>
struct ConvertFrom {
  template <Element To>
  struct Into {
    static ConvertRun run() {
      if constexpr (is_widening(From, To)) return convert_run<Source<From, Unsigned>, To>;
      return nullptr;
    }
  };
};

template <Element From>
struct FindConversion {
  static ConvertRun run(Element to, bool is_unsigned) {
    if constexpr (From >= Element::I16 && From <= Element::I64) {
      if (is_unsigned) return with_element<ConvertFrom<From, true>::template Into>(to);
    }
    return with_element<ConvertFrom<From, false>::template Into>(to);
  }
};

ConvertRun find_conversion(const StepTypes& types) {
  return with_element<FindConversion>(types.element[kLeft], types.element[kResult], types.is_unsigned);
}

#else  // the plan
#include <vector>

#include "cpu/kernel.h"

namespace fasteinsum::cpu {
namespace {

using ConvertRun = void (*)(const void*, int64_t, void*, int64_t, int64_t);

constexpr bool is_widening(Element from, Element to) { return from != to && promoted(from, to) == to; }

}  // namespace
}  // namespace fasteinsum::cpu

#define FE_LOOPS "cpu/kernels/convert.cpp"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {
namespace {

// In cycles.
constexpr double kRun = 14, kConvertedVector = 1.5, kConvertedElement = 1.3;
constexpr int64_t kLongestRun = 4096;

// The bytes of the value that stands for the empty sum of max-plus or min-plus. Only little-endian processors
// are supported.
std::array<char, 8> infinity_in(Element type, Semiring semiring, bool is_unsigned) {
  using Bytes = std::array<char, 8>;
  const double infinity = semiring == Semiring::MinPlus ? HUGE_VAL : -HUGE_VAL;
  if (type == Element::F64) return std::bit_cast<Bytes>(infinity);
  if (type == Element::F32) return std::bit_cast<Bytes>(std::array{float(infinity), 0.f});
  const int64_t most = is_unsigned || type == Element::U8 ? -1 : INT64_MAX >> (64 - 8 * bytes_of(type));
  return std::bit_cast<Bytes>(semiring == Semiring::MinPlus ? most : -most - 1);
}

struct Conversion final : Kernel {
  void run(const Job& job) const override {
    const int64_t pieces_of_run = ceil_div(inner.size, kLongestRun);
    const int64_t from_bytes = bytes_of(job.types.element[kLeft]),
                  to_bytes = bytes_of(job.types.element[kResult]);
    Odometer at(outer, job.blocks.begin / pieces_of_run);
    int64_t start = job.blocks.begin % pieces_of_run * kLongestRun;
    for (int64_t block = job.blocks.begin; block < job.blocks.end; ++block) {
      const char* from =
          static_cast<const char*>(job.left) + (at.offset[kLeft] + start * inner.stride[kLeft]) * from_bytes;
      char* to =
          static_cast<char*>(job.result) + (at.offset[kResult] + start * inner.stride[kResult]) * to_bytes;
      const int64_t count = std::min(kLongestRun, inner.size - start);
      convert(from, inner.stride[kLeft], to, inner.stride[kResult], count);
      if (job.types.widens_infinity()) widen_infinities(job.types, from, to, count);
      start += kLongestRun;
      if (start < inner.size) continue;
      start = 0;
      at.advance();
    }
  }

  void widen_infinities(const StepTypes& types, const char* from, char* to, int64_t count) const {
    const auto narrow = infinity_in(types.element[kLeft], types.semiring, types.is_unsigned),
               wide = infinity_in(types.element[kResult], types.semiring, false);
    const int64_t from_bytes = bytes_of(types.element[kLeft]), to_bytes = bytes_of(types.element[kResult]);
    for (int64_t i = 0; i < count; ++i) {
      if (std::memcmp(from + i * inner.stride[kLeft] * from_bytes, narrow.data(), from_bytes) == 0)
        std::memcpy(to + i * inner.stride[kResult] * to_bytes, wide.data(), to_bytes);
    }
  }

  ConvertRun convert;
  Dim inner = {1, {}};
  std::vector<Dim> outer;
};

bool applies(const Step& step, const Census& census, const Machine&, Variant) {
  return step.unary && census.summed == 0 && is_widening(step.element[kLeft], step.element[kResult]) &&
         step.repeats.once() && !step.scaled && !step.adds_to_zero && !step.conjugated[kLeft];
}

Dims in_order_of_result(const Step& step) {
  Dims dims = step.dims;
  sort_by(dims, kResult);
  if (dims.empty()) dims.push_back({1, {}});
  return dims;
}

double price(const Step& step, const Machine& machine, Variant) {
  const Dim inner = in_order_of_result(step)[0];
  const Element from = step.element[kLeft], to = step.element[kResult];
  const bool in_vectors =
      inner.stride[kLeft] == 1 && inner.stride[kResult] == 1 && is_complex(from) == is_complex(to);
  const int64_t lanes = machine.geometry().lanes(to), vectors = in_vectors ? inner.size / lanes : 0;
  const bool jumps = inner.distance(kLeft) * bytes_of(from) >= kLineBytes;
  const double run = kRun + vectors * kConvertedVector +
                     (inner.size - vectors * lanes) * kConvertedElement * (jumps ? 3 : 1);
  return run * volume(step.dims) / inner.size;
}

std::unique_ptr<Kernel> plan(Step& step, const Machine& machine, Variant) {
  auto kernel = std::make_unique<Conversion>();
  const Dims dims = in_order_of_result(step);
  kernel->inner = dims[0];
  kernel->outer.assign(dims.begin() + 1, dims.end());
  kernel->convert = FE_FOR_SET(machine.isa, find_conversion)(step);
  kernel->name = "convert";
  kernel->blocks = volume(kernel->outer) * ceil_div(dims[0].size, kLongestRun);
  return kernel;
}

}  // namespace

extern const Family kConvert = {.applies = applies, .price = price, .plan = plan, .converts = true};

}  // namespace fasteinsum::cpu
#endif
