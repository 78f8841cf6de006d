// The functions of NumPy and of libraries on top of it, as spellings of the entry. Each gives None for a call
// that the original has to run: one that it might read differently, refuse, warn of, or answer otherwise.
#pragma once

#include "arrays/entry.h"

namespace fasteinsum::arrays {

py::object numpy_einsum(Objects args, PyObject* out, PyObject* optimize, PyObject* keywords);
py::object numpy_tensordot(PyObject* a, PyObject* b, PyObject* axes);
// pyscf's or cotengra's, which contract in pairs. The keywords are those of fasteinsum.einsum.
py::object library_einsum(Objects args, PyObject* keywords, int threads);

}  // namespace fasteinsum::arrays
