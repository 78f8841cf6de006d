#ifdef FE_SET  // the loops

// Magnitudes are compared as the integers that their bits make.
template <Element Type>
class Scanner {
  using E = Elements<Type>;
  using Real = typename E::Real;
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  using V = Vector<Bits>;
  static constexpr int kFraction = std::numeric_limits<Real>::digits - 1;
  static constexpr Bits kUnit = Bits(1) << kFraction, kLargest = std::numeric_limits<Bits>::max();

 public:
  FE_INLINE Scanner() : least_(repeat<V>(kLargest)), least_nonzero_(least_), most_() {}

  FE_INLINE void add(const typename E::Item* from, Dim along) {
    if (along.stride[kLeft] != 1 || along.size < E::kLanes) {
      for (int64_t i = 0; i < along.size; ++i) add(E::broadcast(from + i * along.stride[kLeft]));
      return;
    }
    for (int64_t i = 0; i + E::kLanes < along.size; i += E::kLanes) add(E::load(from + i));
    add(E::load(from + along.size - E::kLanes));
  }

  void report(Exponents& found) const {
    for (int lane = 0; lane < kCount<V>; ++lane) {
      found.add({.least = least_[lane] < 0 ? Exponents::kNone : exponent_of(least_[lane] - kUnit),
                 .least_nonzero = exponent_of(std::min<Bits>(least_nonzero_[lane], kLargest - 1) + 1),
                 .most_finite = exponent_of(std::max<Bits>(most_[lane], kUnit) - kUnit),
                 .is_finite = least_[lane] >= 0,
                 .has_infinity = least_[lane] == std::numeric_limits<Bits>::min()});
    }
  }

 private:
  FE_INLINE void add(typename E::V numbers) {
    const V magnitudes = bits<V>(numbers) & kLargest;
    const V raised = magnitudes + kUnit;            // infinities and NaN wrap to negative integers
    const V lowered = (magnitudes - 1) & kLargest;  // and here zeros wrap to the largest
    least_ = raised < least_ ? raised : least_;
    most_ = raised > most_ ? raised : most_;
    least_nonzero_ = lowered < least_nonzero_ ? lowered : least_nonzero_;
  }

  static int exponent_of(Bits magnitude) {
    const int biased = magnitude >> kFraction;
    return biased == 0 ? Exponents::kNone : biased - (std::numeric_limits<Real>::max_exponent - 1);
  }

  V least_, least_nonzero_, most_;
};

template <Element Type>
struct ScanRuns {
  static void run(const ScanPlan& plan, const char* data, Range pieces, Exponents* found) {
    if constexpr (!is_integer(Type)) {
      Scanner<Type> scanner;
      const int64_t per_run = plan.pieces_of_run();
      Odometer at(plan.outer, pieces.begin / per_run);
      for (int64_t piece = pieces.begin, part = piece % per_run; piece < pieces.end; ++piece) {
        const int64_t start = part * kScannedAtOnce;
        scanner.add(reinterpret_cast<const typename Elements<Type>::Item*>(data) + at.offset[kLeft] +
                        start * plan.inner.stride[kLeft],
                    {std::min(kScannedAtOnce, plan.inner.size - start), plan.inner.stride});
        if (++part < per_run) continue;
        part = 0;
        at.advance();
      }
      scanner.report(*found);
    }
  }
};

void scan_runs(const ScanPlan& plan, const char* data, Range pieces, Exponents* found) {
  with_element<ScanRuns>(plan.type, plan, data, pieces, found);
}

#else
#include "cpu/refinements/range.h"

#include <cmath>
#include <limits>
#include <mutex>

#include "cpu/costs.h"

namespace fasteinsum::cpu {
namespace {

constexpr int64_t kScannedAtOnce = 16384;

// The tensor has the strides on the left.
struct ScanPlan {
  Element type;
  Dim inner = {1, {}};
  std::vector<Dim> outer;

  int64_t pieces_of_run() const { return ceil_div(inner.size, kScannedAtOnce); }
};

}  // namespace
}  // namespace fasteinsum::cpu

#define FE_LOOPS "cpu/refinements/range.cpp"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {
namespace {

// In cycles, on Zen 5.
constexpr double kScannedVector = 2, kScannedRun = 8, kScan = 60;

// Of the type that a step sums in.
struct Limits {
  explicit Limits(Element type) {
    if (type == Element::F64 || type == Element::C128) *this = {-1022, 1023, 53};
  }
  Limits(int least, int most, int bits) : least_normal(least), greatest(most), digits(bits) {}

  int least_normal = -126, greatest = 127, digits = 24;
};

struct Doubts {
  bool overflow, underflow;

  bool any() const { return overflow || underflow; }
};

// What the magnitudes on either side of a sum leave open.
class Judge {
 public:
  Judge(Element type, double terms)
      : limits_(type), bits_of_terms_(std::ceil(std::log2(terms)) + is_complex(type)) {}

  // Beside a sum that is this large, every term that underflowed is lost in the rounding anyway.
  Doubts after_result(const Exponents& result) const {
    return {!result.is_finite, result.least < limits_.least_normal + limits_.digits + bits_of_terms_};
  }

  // A NaN reaches the same results in every order. An infinity does not: one order may keep it, and another
  // make a NaN of it.
  Doubts after_operands(std::span<const Exponents> operands) const {
    int least = 0, most = bits_of_terms_;
    for (const Exponents& found : operands) {
      least += found.least_nonzero;
      most += found.most_finite + 1;
    }
    return {most > limits_.greatest || ranges::any_of(operands, &Exponents::has_infinity),
            least < limits_.least_normal};
  }

 private:
  Limits limits_;
  int bits_of_terms_;
};

class Scan {
 public:
  Scan(DimSpan all, Side side, Element type, const Machine& machine)
      : plan_{type, {1, {}}, {}}, machine_(machine) {
    Dims dims;
    for (const Dim& dim : all) {
      if (dim.in(side)) dims.push_back({dim.size, {dim.stride[side], 0, 0}});
    }
    fuse(dims);
    sort_by(dims, kLeft);
    if (!dims.empty()) plan_ = {type, dims[0], {dims.begin() + 1, dims.end()}};
    const int64_t lanes = machine.geometry().lanes(type), run = plan_.inner.size;
    const int64_t loads = plan_.inner.stride[kLeft] == 1 && run >= lanes ? ceil_div(run, lanes) : run;
    cycles = kScan + volume(plan_.outer) * (kScannedRun + loads * kScannedVector);
  }

  Exponents of(const Buffer& tensor) const {
    const int64_t pieces = volume(plan_.outer) * plan_.pieces_of_run();
    const int workers = std::clamp<double>(cycles / machine_.cycles_per_thread, 1,
                                           std::min<int64_t>(machine_.threads, pieces));
    Exponents all;
    std::mutex mutex;
    share(machine_.pool, pieces, workers, workers, [&](int64_t, int64_t begin, int64_t end) {
      Exponents found;
      FE_FOR_SET(machine_.isa, scan_runs)(plan_, tensor.data, {begin, end}, &found);
      const std::lock_guard lock(mutex);
      all.add(found);
    });
    return all;
  }

  double cycles;

 private:
  ScanPlan plan_;
  Machine machine_;
};

class CheckedTask final : public Task {
 public:
  CheckedTask(std::unique_ptr<const Task> task, const Step& step, const Machine& machine)
      : task_(std::move(task)),
        result_(step.dims, kResult, step.element[kResult], machine),
        judge_(step.element[kResult],
               volume(step.dims) / footprint(step.dims, kResult) * std::abs(step.repeats.count)),
        check_(step.check) {
    double of_operands = 0;
    for (Side side : {kLeft, kRight}) {
      if (side == kLeft || !step.unary)
        of_operands += operands_.emplace_back(step.dims, side, step.element[side], machine).cycles;
    }
    starts_with_result_ = result_.cycles <= of_operands;
    cycles = task_->cycles + std::min(result_.cycles, of_operands);
    memory = task_->memory;
  }

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override {
    task_->run(operands, result, context);
    if (check_ == RangeCheck::Finite) {
      if (!result_.of(result).is_finite) context.findings->overflow = true;
      return;
    }
    Doubts doubts = {true, check_ == RangeCheck::Both};
    for (bool by_result : {starts_with_result_, !starts_with_result_}) {
      const Doubts left = by_result ? judge_.after_result(result_.of(result)) : after_operands(operands);
      doubts = {doubts.overflow && left.overflow, doubts.underflow && left.underflow};
      if (!doubts.any()) return;
    }
    (doubts.overflow ? context.findings->overflow : context.findings->underflow) = true;
  }
  StepReport report() const override { return task_->report(); }

 private:
  Doubts after_operands(const Buffer* buffers) const {
    Exponents found[2];
    for (size_t i = 0; i < operands_.size(); ++i) found[i] = operands_[i].of(buffers[i]);
    return judge_.after_operands({found, operands_.size()});
  }

  std::unique_ptr<const Task> task_;
  Scan result_;
  std::vector<Scan> operands_;
  Judge judge_;
  RangeCheck check_;
  bool starts_with_result_;
};

}  // namespace

Exponents exponents_of(const Scanned& scanned, const Machine& machine) {
  const auto& [tensor, buffer] = scanned;
  if (ranges::count(tensor.sizes, 0)) return {};
  // Integers are not read, but taken at their largest.
  if (is_integer(tensor.type))
    return {.most_finite = tensor.type == Element::Bool ? 0 : int(8 * bytes_of(tensor.type))};
  Dims dims;
  for (size_t axis = 0; axis < tensor.sizes.size(); ++axis) {
    if (tensor.sizes[axis] > 1) dims.push_back({tensor.sizes[axis], {tensor.strides[axis], 0, 0}});
  }
  return Scan(dims, kLeft, tensor.type, machine).of(buffer);
}

std::unique_ptr<const Task> with_range_check(std::unique_ptr<const Task> task, const Step& step,
                                             const Machine& machine) {
  return std::make_unique<CheckedTask>(std::move(task), step, machine);
}

bool result_is_in_range(const Scanned& result, double terms, const Machine& machine) {
  return !Judge(result.tensor.type, terms).after_result(exponents_of(result, machine)).any();
}

bool products_are_in_range(const Scanned& left, const Scanned& right, double terms, const Machine& machine) {
  const Exponents found[] = {exponents_of(left, machine), exponents_of(right, machine)};
  return !Judge(left.tensor.type, terms).after_operands(found).any();
}

bool may_leave_range(std::span<const Exponents> factors, Element type) {
  constexpr double kManyTerms = 0x1p32;
  // Some of them may be multiplied first, so one that is small does not make up for one that is large.
  std::vector<Exponents> beside_one(factors.begin(), factors.end());
  for (Exponents& found : beside_one) found.add({.least_nonzero = 0, .most_finite = -1});
  return Judge(type, kManyTerms).after_operands(beside_one).any();
}

bool is_underflow_harmless(std::span<const Operand> operands, const Buffer* buffers, const Operand& result,
                           const Buffer& result_buffer, const Machine& machine) {
  // Up to this gain, the loss is within the rounding of any result that is a normal number.
  constexpr int kHarmlessGainBits = 4;
  constexpr int kSpareBits = 16;  // for the many terms that may have underflowed
  int64_t gain_bits = 0;
  for (const Operand& operand : operands)
    gain_bits += std::max(0, exponents_of({operand, *buffers++}, machine).most_finite);
  const Limits limits(result.type);
  return gain_bits <= kHarmlessGainBits || exponents_of({result, result_buffer}, machine).least >=
                                               limits.least_normal + gain_bits + limits.digits + kSpareBits;
}

}  // namespace fasteinsum::cpu
#endif
