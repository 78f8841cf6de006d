// The entry for arrays: operands in, a cached plan, and the result out.
#pragma once

#include "arrays/numpy.h"

namespace fasteinsum::arrays {

// How the function that a call stands in for would compute.
enum class Original {
  None,
  TermByTerm,  // with no intermediate to overflow or underflow, and silently
  InPairs,     // in an order of its own, and under numpy.errstate
};

// What NumPy's and pyscf's functions ask for beyond our own keywords.
struct Manner {
  char order = 'K';           // as in NumPy
  bool prefers_rows = false;  // order K then gives a contiguous result from contiguous operands
  NPY_CASTING casting = NPY_SAFE_CASTING;
  int most_threads = INT32_MAX;
  Original original = Original::None;
  bool sees_to_memory = true;  // unless Python has

  bool stands_in() const { return original != Original::None; }
};

struct Outcome {
  py::object result = {};          // an array, even without axes
  const char* obstacle = nullptr;  // why there is none. Nothing has then been written.
  int float_faults = 0;            // the flags that the kernels raised
};

// Does just what the call asks for, or nothing.
Outcome einsum(const Call& call, const Manner& manner = {});

// A view of the operand, if the equation only reorders it. Otherwise null.
py::object try_view(const Call& call);

// What a caller gets: None without a result, and a scalar for a new one without axes.
py::object deliver(Outcome&& outcome, const Keywords& keywords);

}  // namespace fasteinsum::arrays
