// One step of a contraction: result = repeats * sum(left * right). Every device consumes this record.
#pragma once

#include <complex>
#include <string>

#include "core/dims.h"
#include "core/element.h"

namespace fasteinsum {

// How many times a sum counts each term. A summed label along which nothing varies only repeats the terms,
// and a lazily negated operand counts them -1 times.
struct Repeats {
  double count = 1;
  int64_t wrapped = 1;  // the same modulo 2^64, which keeps integer sums exact

  void multiply(int64_t factor) {
    count *= factor;
    wrapped *= factor;
  }
  bool once() const { return count == 1; }
  bool never() const { return count == 0; }  // an empty sum, whose operand must not be read
};

// What stands for a step's sum and product. In all but the plain one, the product is an addition.
enum class Semiring : uint8_t { Plain, MaxPlus, MinPlus, Log };
constexpr std::string_view kSemiringNames[] = {"", "max_plus", "min_plus", "log"};

// The plain one has no name.
constexpr std::optional<Semiring> semiring_named(std::string_view name) {
  const auto* found = ranges::find(kSemiringNames, name);
  if (name.empty() || found == std::end(kSemiringNames)) return std::nullopt;
  return Semiring(found - kSemiringNames);
}

constexpr bool has_semiring(Element type, Semiring semiring) {
  if (semiring == Semiring::Plain) return true;
  return !is_complex(type) && type != Element::Bool && !(is_integer(type) && semiring == Semiring::Log);
}

// A scaled step stores alpha * sum + beta * result. If beta is 0, it does not read the result.
struct Scaling {
  std::complex<double> alpha = 1, beta = 0;
  int64_t whole_alpha = 1, whole_beta = 0;  // the same for integers, exactly
};

struct StepTypes {
  std::array<Element, 3> element;
  std::array<bool, 2> conjugated = {false, false};
  bool unary = false;  // no right operand: a sum, a copy or a conversion
  Repeats repeats = {};
  Semiring semiring = Semiring::Plain;
  bool scaled = false;  // by the Scaling that each run brings
  // A last operand, such as a bias, with the result's type. It is added, or beta multiplies it in the
  // result's place.
  bool has_addend = false;
  // A sum starts from +0, and so never gives -0. With this, neither does a single term, nor a negated sum.
  bool adds_to_zero = false;
  bool is_unsigned = false;  // a conversion reads the bits of its operand so, whatever its type says

  // The integer that stands for a semiring's infinity has to become the wider type's.
  bool widens_infinity() const {
    return semiring != Semiring::Plain && is_integer(element[kLeft]) && element[kLeft] != element[kResult];
  }
  void swap_operands() {
    std::swap(element[kLeft], element[kRight]);
    std::swap(conjugated[kLeft], conjugated[kRight]);
  }
};

// Which ways of leaving the range of its type a step must be seen to avoid: see cpu/refinements/range.h.
// With Finite, an infinity or a NaN in the result counts as an overflow, wherever it came from.
enum class RangeCheck : uint8_t { None, Overflow, Both, Finite };

// A summed dimension of a binary step is in both operands, and a kept one in at least one.
struct Step : StepTypes {
  Dims dims;
  Offsets whole_bytes = {};  // if a tensor is one slice of a larger one, that one's
  bool twins = false;        // both operands start at one address
  // Of each square result, only what lies on the diagonal or before it in its row is needed.
  bool triangular = false;
  RangeCheck check = RangeCheck::None;

  void swap_operands() {
    StepTypes::swap_operands();
    std::swap(whole_bytes[kLeft], whole_bytes[kRight]);
    for (Dim& dim : dims) std::swap(dim.stride[kLeft], dim.stride[kRight]);
  }
  int64_t bytes(Side side) const { return footprint(dims, side) * bytes_of(element[side]); }
  bool exceeds(Side side, int64_t cache_bytes) const {
    return std::max(bytes(side), whole_bytes[side]) > cache_bytes;
  }
};

// How the CPU's threads share a step, by the cost model.
struct Sharing {
  double cycles = 0;  // of all threads together
  int threads = 1;
  double busiest = 1;  // that thread's part of the cycles
};

// What a back end tells users about a step.
struct StepReport {
  std::string kernel;
  int64_t copied_bytes = 0;
  int64_t scratch_bytes = 0;
  int64_t launches = 1;
  Sharing sharing = {};
};

}  // namespace fasteinsum
