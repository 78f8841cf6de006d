// Hands a call that may need too much memory to python/fasteinsum/_memory_limit/unasked.py.
#pragma once

#include "python/arguments.h"

namespace fasteinsum {

// The reference is never dropped.
void set_slicer(py::object run_within_memory);

// Gives the result, or None if the call should run whole after all. The result goes to `out` unless that is
// None. `original` says how the function that the call stands in for would contract, and is null if there is
// none.
py::object ask_slicer(std::string_view equation, py::handle operands, const Keywords& keywords,
                      py::handle out, const char* original);

}  // namespace fasteinsum
