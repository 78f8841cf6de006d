// The processor's floating-point mode and flags, of which each thread has its own.
#pragma once

#include <atomic>
#include <cfenv>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fasteinsum::platform {

#ifdef __x86_64__
constexpr int kOverflow = _MM_EXCEPT_OVERFLOW, kUnderflow = _MM_EXCEPT_UNDERFLOW,
              kInvalid = _MM_EXCEPT_INVALID;
#else
constexpr int kOverflow = FE_OVERFLOW, kUnderflow = FE_UNDERFLOW, kInvalid = FE_INVALID;
#endif
constexpr int kFloatFaults = kOverflow | kUnderflow | kInvalid;

#ifdef __x86_64__
// <cfenv> would also save and load the x87 unit, which takes longer than a tiny call.
using FloatState = unsigned;
inline FloatState float_state() { return _mm_getcsr(); }
inline void set_float_state(FloatState state) { _mm_setcsr(state); }
inline int float_faults() { return _mm_getcsr() & kFloatFaults; }
inline void add_float_faults(int faults) { _mm_setcsr(_mm_getcsr() | faults); }
inline void clear_float_faults() {
  if (float_faults()) _mm_setcsr(_mm_getcsr() & ~kFloatFaults);
}
#else
using FloatState = std::fenv_t;
inline FloatState float_state() {
  FloatState state;
  std::fegetenv(&state);
  return state;
}
inline void set_float_state(const FloatState& state) { std::fesetenv(&state); }
inline int float_faults() { return std::fetestexcept(kFloatFaults); }
inline void add_float_faults(int faults) { std::feraiseexcept(faults); }
inline void clear_float_faults() { std::feclearexcept(kFloatFaults); }
#endif

// For work in which subnormal results do not matter. On x86 each one takes some 150 cycles.
class WithoutSubnormals {
#ifdef __x86_64__
 public:
  WithoutSubnormals() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON); }
  ~WithoutSubnormals() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
#endif
};

// Makes several threads compute as if they were the one that creates this: they round and flush to zero as it
// does, and it ends up with their flags.
class SharedFloatState {
 public:
  ~SharedFloatState() {
    if (faults_) add_float_faults(faults_);
  }

  class Adoption {
   public:
    explicit Adoption(SharedFloatState& shared) : shared_(shared) { set_float_state(shared.callers_); }
    ~Adoption() {
      if (const int faults = float_faults()) shared_.faults_ |= faults;
      set_float_state(own_);
    }

   private:
    SharedFloatState& shared_;
    const FloatState own_ = float_state();
  };

 private:
  const FloatState callers_ = float_state();
  std::atomic<int> faults_ = 0;
};

}  // namespace fasteinsum::platform
