// NumPy's C interface, and its dtypes as the engine's element types.
#pragma once

#include "python/arguments.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#define NO_IMPORT_UFUNC
#define PY_UFUNC_UNIQUE_SYMBOL fasteinsum_uses_no_ufunc_api
#include <numpy/ufuncobject.h>

namespace fasteinsum::arrays {

inline PyArrayObject* as_array(py::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }
inline PyArray_Descr* as_dtype(py::handle object) { return reinterpret_cast<PyArray_Descr*>(object.ptr()); }

// Gives a new reference, or null with the error set.
template <class Body>
PyObject* for_python(const Body& body) {
  try {
    return body().release().ptr();
  } catch (py::error_already_set& raised) {
    raised.restore();
  } catch (const OutOfMemory& refusal) {
    PyErr_SetString(PyExc_MemoryError, refusal.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& failure) {
    PyErr_SetString(PyExc_RuntimeError, failure.what());
  }
  return nullptr;
}

// Sums of unsigned integers have the bits of signed ones.
inline std::optional<Element> element_of(const PyArray_Descr* dtype) {
  if (!PyArray_ISNBO(dtype->byteorder)) return std::nullopt;
  switch (dtype->type_num) {
    case NPY_BOOL: return Element::Bool;
    case NPY_UBYTE: return Element::U8;
    case NPY_BYTE: return Element::I8;
    case NPY_SHORT:
    case NPY_USHORT: return Element::I16;
    case NPY_INT:
    case NPY_UINT: return Element::I32;
    case NPY_LONG:
    case NPY_ULONG: return sizeof(npy_long) == 4 ? Element::I32 : Element::I64;  // Windows has the former
    case NPY_LONGLONG:
    case NPY_ULONGLONG: return Element::I64;
    case NPY_HALF: return Element::F16;
    case NPY_FLOAT: return Element::F32;
    case NPY_DOUBLE: return Element::F64;
    case NPY_CFLOAT: return Element::C64;
    case NPY_CDOUBLE: return Element::C128;
    default: return std::nullopt;
  }
}

}  // namespace fasteinsum::arrays
