// The functions of NumPy and pyscf, as spellings of the entry. Each gives None for a call that the original
// has to run: one that it might read differently, refuse, warn of, or answer otherwise.
#pragma once

#include "arrays/entry.h"

namespace fasteinsum::arrays {

py::object numpy_einsum(Objects args, PyObject* out, PyObject* optimize, PyObject* keywords);
py::object numpy_tensordot(PyObject* a, PyObject* b, PyObject* axes);
// The keywords are those of fasteinsum.einsum.
py::object pyscf_einsum(Objects args, PyObject* keywords, int threads);

}  // namespace fasteinsum::arrays
