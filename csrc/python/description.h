// Plans a call without operands, for python/fasteinsum/_core/description.py, which names every field.
#pragma once

#include "python/planner.h"

namespace fasteinsum {

// The `request` says where the call would run, and the `keywords`, as for fasteinsum.einsum, the rest.
py::dict describe(const Binding& binding, std::string_view equation, const py::sequence& operands,
                  const py::dict& keywords, Request request);

}  // namespace fasteinsum
