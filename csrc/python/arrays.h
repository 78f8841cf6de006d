// NumPy's arrays as operands and results, without a copy and without a tensor.
#pragma once

#include "python/interpreter.h"

namespace fasteinsum::arrays {

void import_numpy();
bool is_array(PyObject* object);
bool is_half(PyObject* object);

// How a new result lies in memory.
enum class Layout {
  Keep,        // NumPy's order="K"
  PreferRows,  // the same, but contiguous if the operands are
  Rows,
};

struct Options {
  Order order = {};
  Layout layout = Layout::Keep;
  PyObject* out = nullptr;
  int most_threads = INT32_MAX;
  std::optional<Scaling> scaling = std::nullopt;
};

// A new reference to the result, which has the dtype that NumPy promotes the operands to. It is None unless
// they are all arrays that the kernels can read as they are, and `out`, if given, can be written while they
// do.
PyObject* einsum(std::string_view equation, std::span<PyObject* const> operands, const Options& options);

// Whether numpy.einsum reads the equation as we do.
bool is_spelled_for_numpy(std::string_view equation);

}  // namespace fasteinsum::arrays
