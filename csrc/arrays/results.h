// New arrays, and views.
#pragma once

#include "arrays/numpy.h"
#include "core/plan.h"

namespace fasteinsum::arrays {

py::object allocate_result(const Plan& plan, PyArray_Descr* dtype);

// For an expression that only reorders. The array may have any dtype and any strides.
py::object view_of(const Expression& expression, PyArrayObject* array);

}  // namespace fasteinsum::arrays
