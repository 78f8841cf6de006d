// Calls whose answer in NumPy depends on the steps that it takes, and not only on the equation.
#pragma once

#include "arrays/entry.h"
#include "arrays/operands.h"

namespace fasteinsum::arrays {

// Why the original has to run the call, or nullptr. The arrays must have been read.
const char* quirk_of_original(const Expression& expression, const Arrays& arrays, PyArray_Descr* dtype,
                              const Keywords& keywords, const Manner& manner);

}  // namespace fasteinsum::arrays
