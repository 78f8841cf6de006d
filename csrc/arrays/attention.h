// fasteinsum.attention on arrays, and its description for any operands.
#pragma once

#include "arrays/numpy.h"

namespace fasteinsum::arrays {

void define_attention(py::module_& module);

}  // namespace fasteinsum::arrays
