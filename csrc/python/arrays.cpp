#include "python/arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <numpy/arrayobject.h>

#include "device/host.h"
#include "device/pages.h"
#include "torch/entry.h"

namespace fasteinsum::arrays {
namespace {

int (*blas_threads)() = nullptr;

// Sums of unsigned integers have the bits of signed ones.
std::optional<Element> element_of_dtype(const PyArray_Descr* dtype) {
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
    case NPY_ULONG:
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

class Array {
 public:
  explicit Array(PyObject* object) : array_(reinterpret_cast<PyArrayObject*>(object)) {
    if (!PyArray_CheckExact(object) || !PyArray_ISALIGNED(array_) || !(type_ = element_of_dtype(dtype())))
      return;
    const int64_t bytes = bytes_of(*type_);
    for (int axis = 0; axis < PyArray_NDIM(array_); ++axis) {
      const int64_t size = PyArray_DIM(array_, axis), stride = PyArray_STRIDE(array_, axis);
      if (size > 1 && (stride & (bytes - 1))) type_.reset();
      sizes_.push_back(size), strides_.push_back(stride >> std::countr_zero(uint64_t(bytes)));
    }
  }

  bool is_readable() const { return type_.has_value(); }
  PyArrayObject* get() const { return array_; }
  PyArray_Descr* dtype() const { return PyArray_DESCR(array_); }
  Operand operand() const { return {sizes_, strides_, *type_, false, false}; }
  Buffer buffer() const { return {PyArray_BYTES(array_)}; }

  bool may_overlap(const Array& other) const {
    return bound(-1) <= other.bound(1) && other.bound(-1) <= bound(1);
  }

 private:
  // The address of its first or last byte.
  intptr_t bound(int direction) const {
    intptr_t offset = direction > 0;
    for (size_t axis = 0; axis < sizes_.size(); ++axis)
      offset += strides_[axis] * direction > 0 ? (sizes_[axis] - 1) * strides_[axis] : 0;
    return reinterpret_cast<intptr_t>(PyArray_DATA(array_)) + offset * bytes_of(*type_) - (direction > 0);
  }

  PyArrayObject* array_;
  std::optional<Element> type_;
  c10::SmallVector<int64_t, 8> sizes_, strides_;
};

using Arrays = c10::SmallVector<Array, 3>;

py::object owned(void* reference) {
  if (!reference) throw python_error();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(reference));
}

// NumPy's hook for an array's memory: with it, an array owns pages that we take back when it is freed.
PyObject* page_handler() {
  static constexpr auto take = [](void*, size_t bytes) -> void* {
    try {
      return take_pages(std::max<size_t>(bytes, 1));
    } catch (const std::exception&) {
      return nullptr;
    }
  };
  static PyDataMem_Handler handler = {
      "fasteinsum",
      1,
      {nullptr, take,
       [](void*, size_t count, size_t bytes) {
         void* start = take(nullptr, count * bytes);
         return start ? std::memset(start, 0, count * bytes) : nullptr;
       },
       [](void*, void* old, size_t bytes) {
         void* start = take(nullptr, bytes);
         if (start && old) std::memcpy(start, old, std::min(bytes, size_of_pages(old))), give_back_pages(old);
         return start;
       },
       [](void*, void* start, size_t) { start ? give_back_pages(start) : void(); }}};
  static PyObject* const capsule = PyCapsule_New(&handler, "mem_handler", nullptr);
  return capsule;
}

py::object new_array(PyArray_Descr* dtype, at::IntArrayRef sizes, at::IntArrayRef byte_strides, void* data,
                     int flags) {
  TORCH_CHECK_VALUE(sizes.size() <= NPY_MAXDIMS, "einsum: the result has more dimensions than an array can");
  const c10::SmallVector<npy_intp, 8> shape(sizes.begin(), sizes.end()),
      strides(byte_strides.begin(), byte_strides.end());
  Py_INCREF(dtype);
  return owned(PyArray_NewFromDescr(&PyArray_Type, dtype, shape.size(), shape.data(), strides.data(), data,
                                    flags, nullptr));
}

py::object allocate_result(const Plan& plan, PyArray_Descr* dtype) {
  at::DimVector strides;
  for (int64_t stride : plan.strides) strides.push_back(stride * bytes_of(plan.type));
  const bool is_large = size_t(c10::multiply_integers(plan.sizes) * bytes_of(plan.type)) >= kHugePage;
  const bool on_pages = is_large && owned(PyDataMem_GetHandler()).ptr() == PyDataMem_DefaultHandler;
  if (on_pages) owned(PyDataMem_SetHandler(page_handler()));
  const auto restore = c10::make_scope_exit([&] {
    const py::error_scope pending;
    if (on_pages) Py_XDECREF(PyDataMem_SetHandler(nullptr));
  });
  py::object result = new_array(dtype, plan.sizes, strides, nullptr, 0);
  if (poisons_new_tensors) PyArray_FILLWBYTE(reinterpret_cast<PyArrayObject*>(result.ptr()), 255);
  return result;
}

py::object view_of_array(const Plan& plan, PyArrayObject* array) {
  at::DimVector strides(plan.sizes.size());
  for (int axis = 0; int label : plan.expression->terms[0]) strides[label] += PyArray_STRIDE(array, axis++);
  py::object view = new_array(PyArray_DESCR(array), plan.sizes, strides, PyArray_DATA(array),
                              PyArray_FLAGS(array) & NPY_ARRAY_WRITEABLE);
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(view.ptr()), Py_NewRef(array)) != 0)
    throw python_error();
  return view;
}

// Nothing if an operand's bits do not mean in the kernels' type what they do in NumPy's.
py::object promoted_dtype(const Arrays& arrays) {
  auto dtype = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(arrays[0].dtype()));
  const auto descr = [&] { return reinterpret_cast<PyArray_Descr*>(dtype.ptr()); };
  for (const Array& array : arrays) {
    if (array.dtype() != descr()) dtype = owned(PyArray_PromoteTypes(descr(), array.dtype()));
  }
  const auto is_misread = [&](const Array& array) {
    return PyArray_ISUNSIGNED(array.get()) && array.operand().type != Element::U8 &&
           array.operand().type != element_of_dtype(descr());
  };
  return std::ranges::any_of(arrays, is_misread) ? py::object() : dtype;
}

bool suits_as_out(const Array& out, PyArray_Descr* dtype, const Arrays& operands) {
  return out.is_readable() && PyArray_ISWRITEABLE(out.get()) && PyArray_EquivTypes(out.dtype(), dtype) &&
         has_distinct_elements(out.operand()) &&
         std::ranges::none_of(operands, [&](const Array& a) { return a.may_overlap(out); });
}

Request request_for(const Arrays& arrays, PyArray_Descr* dtype, const Options& options) {
  const auto has_rows = [](const Array& array) { return PyArray_IS_C_CONTIGUOUS(array.get()); };
  const bool rows =
      options.layout == Layout::Rows ||
      (options.layout == Layout::PreferRows && arrays.size() > 1 && std::ranges::all_of(arrays, has_rows));
  // Every limit that the user has set applies: torch's, that of NumPy's BLAS, and the caller's.
  const int threads =
      std::min({host_machine().threads, blas_threads ? blas_threads() : INT32_MAX, options.most_threads});
  return {.device = c10::kCPU,
          .type = element_of_dtype(dtype),
          .layout = rows ? Request::Layout::Exact : Request::Layout::NumPy,
          .array_threads = std::max(threads, 1)};
}

}  // namespace

void import_numpy() {
  if (_import_array() < 0) throw py::error_already_set();
  // A library's handle also finds the symbols of those that it links.
  Dl_info numpy;
  void* library = dladdr(&PyArray_Type, &numpy) ? dlopen(numpy.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  for (const char* name : {"scipy_openblas_get_num_threads64_", "openblas_get_num_threads64_",
                           "openblas_get_num_threads", "MKL_Get_Max_Threads"}) {
    if (library && !blas_threads) blas_threads = reinterpret_cast<int (*)()>(dlsym(library, name));
  }
}

bool is_array(PyObject* object) { return PyArray_CheckExact(object); }

bool is_half(PyObject* object) {
  return is_array(object) && PyArray_TYPE(reinterpret_cast<PyArrayObject*>(object)) == NPY_HALF;
}

PyObject* einsum(std::string_view equation, std::span<PyObject* const> objects, const Options& options) {
  Arrays arrays;
  for (PyObject* object : objects) {
    if (!arrays.emplace_back(object).is_readable()) Py_RETURN_NONE;
  }
  const py::object promoted = arrays.empty() ? py::object() : promoted_dtype(arrays);
  auto* const dtype = reinterpret_cast<PyArray_Descr*>(promoted.ptr());
  const std::optional<Array> out = options.out ? std::optional(Array(options.out)) : std::nullopt;
  if (!dtype || (out && !suits_as_out(*out, dtype, arrays))) Py_RETURN_NONE;

  Request request = request_for(arrays, dtype, options);
  Operands operands;
  c10::SmallVector<Buffer, 3> buffers;
  for (const Array& array : arrays) operands.push_back(array.operand()), buffers.push_back(array.buffer());
  find_twins(operands, [&](int a, int b) { return buffers[a].data == buffers[b].data; });
  const Operand target = out ? out->operand() : Operand{};
  if (out)
    request.layout = Request::Layout::Exact, request.strides = {target.strides.data(), target.strides.size()};
  if (options.scaling && arrays.size() == 1) request.layout = Request::Layout::Exact;  // and so no view
  SharedPlan plan = plan_call(equation, operands, options.order, request);
  if (out && !std::ranges::equal(target.sizes, plan->sizes)) Py_RETURN_NONE;
  if ((request.scaled = options.scaling.has_value())) {
    request.layout = Request::Layout::Exact, request.strides = plan->strides;
    plan = plan_part(*plan->expression, operands, plan->path, request);
  }

  py::object result = out               ? py::reinterpret_borrow<py::object>(options.out)
                      : plan->is_view() ? view_of_array(*plan, arrays[0].get())
                                        : allocate_result(*plan, dtype);
  auto* const array = reinterpret_cast<PyArrayObject*>(result.ptr());
  if (plan->program) {
    std::optional<py::gil_scoped_release> released;
    if (plan->program->cycles() >= kCyclesOfLongWork) released.emplace();
    run_at(*plan->program, buffers.data(), {PyArray_BYTES(array)},
           options.scaling ? &*options.scaling : nullptr);
  }
  result.release();
  return out ? options.out : PyArray_Return(array);
}

bool is_spelled_for_numpy(std::string_view equation) {
  // It does not sum the axes of an ellipsis that the output leaves out.
  const size_t arrow = equation.find('>');
  const bool drops_ellipsis =
      equation.find('.') < arrow && arrow != equation.npos && equation.find('.', arrow) == equation.npos;
  return is_plainly_spelled(equation) && !drops_ellipsis;
}

}  // namespace fasteinsum::arrays
