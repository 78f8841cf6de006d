#include "arrays/results.h"

#include <cstring>

#include "engine/host.h"
#include "engine/pages.h"

namespace fasteinsum::arrays {
namespace {

void* try_taking_pages(void*, size_t bytes) {
  try {
    return take_pages(std::max<size_t>(bytes, 1));
  } catch (const std::exception&) {
    return nullptr;
  }
}

void* take_zeroed_pages(void*, size_t count, size_t bytes) {
  void* start = try_taking_pages(nullptr, count * bytes);
  return start ? std::memset(start, 0, count * bytes) : nullptr;
}

void* move_to_new_pages(void*, void* old, size_t bytes) {
  void* start = try_taking_pages(nullptr, bytes);
  if (!start || !old) return start;
  std::memcpy(start, old, std::min(bytes, size_of_pages(old)));
  give_back_pages(old);
  return start;
}

void free_pages(void*, void* start, size_t) {
  if (start) give_back_pages(start);
}

// While it lives, this thread's new arrays own pages that we take back when they are freed. A hook that the
// program has set for their memory stays in place.
class OnOurPages {
 public:
  OnOurPages() : is_on_(owned(PyDataMem_GetHandler()).ptr() == PyDataMem_DefaultHandler) {
    static PyDataMem_Handler handler = {
        "fasteinsum", 1, {nullptr, try_taking_pages, take_zeroed_pages, move_to_new_pages, free_pages}};
    static PyObject* const capsule = PyCapsule_New(&handler, "mem_handler", nullptr);
    if (is_on_) owned(PyDataMem_SetHandler(capsule));
  }
  ~OnOurPages() {
    if (is_on_) Py_XDECREF(PyDataMem_SetHandler(nullptr));
  }

 private:
  bool is_on_;
};

py::object new_array(PyArray_Descr* dtype, int rank, const npy_intp* sizes, const npy_intp* strides,
                     void* data, int flags) {
  Py_INCREF(dtype);
  return owned(PyArray_NewFromDescr(&PyArray_Type, dtype, rank, sizes, strides, data, flags, nullptr));
}

}  // namespace

py::object allocate_result(const Plan& plan, PyArray_Descr* dtype) {
  const int rank = plan.sizes.size();
  if (rank > NPY_MAXDIMS) throw Mistake("the result has more dimensions than an array can");
  npy_intp sizes[NPY_MAXDIMS], strides[NPY_MAXDIMS];
  size_t bytes = bytes_of(plan.type);
  for (int axis = 0; axis < rank; ++axis) {
    sizes[axis] = plan.sizes[axis];
    strides[axis] = plan.strides[axis] * bytes_of(plan.type);
    bytes *= plan.sizes[axis];
  }
  std::optional<OnOurPages> pages;
  if (bytes >= kHugePage) pages.emplace();
  py::object result = new_array(dtype, rank, sizes, strides, nullptr, 0);
  if (poisons_new_memory) std::memset(PyArray_DATA(as_array(result)), 255, bytes);
  return result;
}

py::object view_of(const Expression& expression, PyArrayObject* array) {
  npy_intp sizes[NPY_MAXDIMS], strides[NPY_MAXDIMS];
  std::fill_n(strides, expression.rank, 0);
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    const int label = expression.terms[0][axis];
    sizes[label] = PyArray_DIM(array, axis);
    strides[label] += PyArray_STRIDE(array, axis);
  }
  py::object view = new_array(PyArray_DESCR(array), expression.rank, sizes, strides, PyArray_DATA(array),
                              PyArray_FLAGS(array) & NPY_ARRAY_WRITEABLE);
  if (PyArray_SetBaseObject(as_array(view), Py_NewRef(array)) != 0) throw_python_error();
  return view;
}

}  // namespace fasteinsum::arrays
