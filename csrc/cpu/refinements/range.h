// Checks by values that a step stayed within the range of its type.
//
// In another order than the original's, an intermediate can overflow or underflow although the result is an
// ordinary number. Either side of a step can show that this did not happen: operands whose products are all
// in range, or a result that is finite and nowhere tiny. So a check reads the smaller side, and the other
// only if that leaves a doubt. Nothing here depends on the instructions or the library that ran the step.
#pragma once

#include "core/device.h"
#include "cpu/machine.h"

namespace fasteinsum::cpu {

// Adds the step's check to its task. What that cannot rule out, it notes in the context.
std::unique_ptr<const Task> with_range_check(std::unique_ptr<const Task> task, const Step& step,
                                             const Machine& machine);

struct Scanned {
  Operand tensor;
  Buffer buffer;
};

// The two sides on their own, for a sum of this many terms. False leaves a doubt.
bool result_is_in_range(const Scanned& result, double terms, const Machine& machine);
bool products_are_in_range(const Scanned& left, const Scanned& right, double terms, const Machine& machine);

// Of the magnitudes in a tensor, each as the exponent e for which 2^e <= |x| < 2^(e + 1).
struct Exponents {
  static constexpr int kNone = -100'000;  // of zero, and of a subnormal number

  int least = -kNone, least_nonzero = -kNone, most_finite = kNone;
  bool is_finite = true, has_infinity = false;

  void add(const Exponents& other) {
    *this = {std::min(least, other.least), std::min(least_nonzero, other.least_nonzero),
             std::max(most_finite, other.most_finite), is_finite && other.is_finite,
             has_infinity || other.has_infinity};
  }
};

Exponents exponents_of(const Scanned& scanned, const Machine& machine);

// Whether some order of steps on such factors might overflow or underflow.
bool may_leave_range(std::span<const Exponents> factors, Element type);

// Small probabilities underflow all the time. That is harmless unless later factors are large enough to lift
// what was lost into the digits of some result.
bool is_underflow_harmless(std::span<const Operand> operands, const Buffer* buffers, const Operand& result,
                           const Buffer& result_buffer, const Machine& machine);

}  // namespace fasteinsum::cpu
