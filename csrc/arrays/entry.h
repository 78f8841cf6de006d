// The entry for arrays: operands in, a cached plan, and the result out.
#pragma once

#include "arrays/blas.h"
#include "arrays/numpy.h"
#include "python/planner.h"

namespace fasteinsum::arrays {

// What NumPy's and pyscf's functions ask for beyond our own keywords.
struct Manner {
  char order = 'K';           // as in NumPy
  bool prefers_rows = false;  // order K then gives a contiguous result from contiguous operands
  NPY_CASTING casting = NPY_SAFE_CASTING;
  int most_threads = INT32_MAX;
  Spelling spelling = spellings::kOwnOnArrays;
  const Decision* decision = nullptr;  // as in Request
  bool conjugates_first = false;
  std::span<const int64_t> strides = {};  // of a new result, in place of an order

  bool stands_in() const { return spelling.stands_in; }
  bool is_in_pairs() const { return spelling.steps == Spelling::InPairs; }
};

struct Outcome {
  py::object result = {};          // an array, even without axes
  const char* obstacle = nullptr;  // why there is none. An `out` that counts is then as it was.
  int float_faults = 0;            // the flags that the kernels raised
};

inline constexpr char kOutOfRange[] = "a step that may overflow or underflow in our order";

// Does just what the call asks for, or nothing.
Outcome einsum(const Call& call, const Manner& manner = {});

py::object sparse_einsum(const SparseExpression& expression, Objects operands, const Keywords& keywords);

// A view of the operand, if the equation only reorders it. Otherwise null.
py::object try_view(const Call& call);

// What a caller gets: None without a result, and a scalar for a new one without axes.
py::object deliver(Outcome&& outcome, const Keywords& keywords);

cpu::Machine machine_for_arrays(int threads);

// What planning needs to know about arrays.
const Binding& binding();

// The strides that NumPy's iterator gives a result of these sizes with order="K".
Sizes strides_in_kept_order(const Expression& expression, std::span<const Operand> operands,
                            const Sizes& sizes);

}  // namespace fasteinsum::arrays
