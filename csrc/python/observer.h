// Shows an open profile a call that has not come through Python.
#pragma once

#include <functional>

#include "python/gil.h"

namespace fasteinsum {

// Has the profile call `run`, which gives the result, or None if we decline. The profile times it, and may
// time the `original` on copies of the operands. The caller holds the GIL.
void observe(const char* library, std::string_view equation, py::handle operands,
             const std::function<py::object()>& run, py::handle original);

}  // namespace fasteinsum
