#include "arrays/operands.h"

#include <bit>
#include <cstring>

#include "engine/host.h"
#include "engine/pages.h"

namespace fasteinsum::arrays {
namespace {

static_assert(sizeof(npy_intp) == sizeof(int64_t));

// The addresses of its first byte, and of the one after its last.
std::pair<char*, char*> bounds_of(PyArrayObject* array) {
  char *first = PyArray_BYTES(array), *end = first + PyArray_ITEMSIZE(array);
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    const int64_t reach = std::max<int64_t>(PyArray_DIM(array, axis) - 1, 0) * PyArray_STRIDE(array, axis);
    (reach < 0 ? first : end) += reach;
  }
  return {first, end};
}

}  // namespace

Arrays::~Arrays() {
  for (PyArrayObject* array : arrays_) Py_DECREF(array);
}

bool Arrays::take(Objects objects) {
  for (PyObject* object : objects) {
    PyObject* array = PyArray_Check(object) ? Py_NewRef(object) : PyArray_FROM_O(object);
    if (!array && !PyErr_ExceptionMatches(PyExc_Exception)) throw_python_error();
    if (!array) {
      PyErr_Clear();
      return false;
    }
    arrays_.push_back(as_array(array));
  }
  return true;
}

const char* Arrays::obstacle() const {
  for (PyArrayObject* array : arrays_) {
    if (element_of(PyArray_DESCR(array))) continue;
    if (PyArray_ISBYTESWAPPED(array)) return "another byte order";
    return PyArray_ISOBJECT(array) ? "an array of objects" : "a dtype without kernels";
  }
  return nullptr;
}

py::object Arrays::promoted_dtype() const {
  InlineVector<PyArray_Descr*, 8> dtypes;
  for (PyArrayObject* array : arrays_) dtypes.push_back(PyArray_DESCR(array));

  if (size_t(ranges::count(dtypes, dtypes[0])) == dtypes.size()) return owned(Py_NewRef(dtypes[0]));
  return owned(PyArray_ResultType(0, nullptr, dtypes.size(), dtypes.data()));
}

void Arrays::read_sizes() {
  for (PyArrayObject* array : arrays_) operands.push_back({{}, sizes_of(array), {}});
}

int64_t Arrays::bytes_to_copy() const {
  int64_t bytes = 0;
  for (PyArrayObject* array : arrays_) bytes += is_addressable(array) ? 0 : PyArray_NBYTES(array);
  return bytes;
}

void Arrays::read() {
  size_t axes = 0;
  for (PyArrayObject*& array : arrays_) {
    axes += PyArray_NDIM(array);
    if (is_addressable(array)) continue;
    py::object copy = owned(PyArray_NewCopy(array, NPY_KEEPORDER));
    Py_DECREF(std::exchange(array, as_array(copy.release())));
  }
  // Planning may run Python, and another thread could then give an array a new shape.
  int64_t* next = numbers_.extend(2 * axes);
  for (PyArrayObject* array : arrays_) {
    const size_t rank = PyArray_NDIM(array);
    ranges::copy(sizes_of(array), next);
    count_strides(array, next + rank);
    const Properties properties = {.type = *element_of(PyArray_DESCR(array)),
                                   .is_unsigned = PyArray_ISUNSIGNED(array)};
    operands.push_back({properties, {next, rank}, {next + rank, rank}});
    buffers.push_back({PyArray_BYTES(array)});
    next += 2 * rank;
  }
  find_twins(operands, [&](int a, int b) { return buffers[a].data == buffers[b].data; });
}

bool is_addressable(PyArrayObject* array) {
  int64_t strides = 0;
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis)
    strides |= PyArray_DIM(array, axis) > 1 ? PyArray_STRIDE(array, axis) : 0;
  return PyArray_ISALIGNED(array) && (strides & (PyArray_ITEMSIZE(array) - 1)) == 0;
}

void count_strides(PyArrayObject* array, int64_t* strides) {
  const int shift = std::countr_zero(uint64_t(PyArray_ITEMSIZE(array)));
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) strides[axis] = PyArray_STRIDE(array, axis) >> shift;
}

bool may_write_into(PyArrayObject* out, const Arrays& operands) {
  if (!PyArray_ISWRITEABLE(out) || !is_addressable(out)) return false;
  const auto bounds = bounds_of(out);
  const auto overlaps = [&](PyArrayObject* operand) {
    const auto [first, end] = bounds_of(operand);
    return first < bounds.second && bounds.first < end;
  };
  int64_t strides[NPY_MAXDIMS];
  count_strides(out, strides);
  return ranges::none_of(operands.all(), overlaps) &&
         (PyArray_IS_C_CONTIGUOUS(out) ||
          has_distinct_elements({{}, sizes_of(out), {strides, sizes_of(out).size()}}));
}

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

py::object allocate_result(const Sizes& shape, const Sizes& element_strides, PyArray_Descr* dtype) {
  const int rank = shape.size();
  if (rank > NPY_MAXDIMS) throw Mistake("the result has more dimensions than an array can");
  npy_intp sizes[NPY_MAXDIMS], strides[NPY_MAXDIMS];
  size_t bytes = PyDataType_ELSIZE(dtype);
  for (int axis = 0; axis < rank; ++axis) {
    sizes[axis] = shape[axis];
    strides[axis] = element_strides[axis] * PyDataType_ELSIZE(dtype);
    bytes *= shape[axis];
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
