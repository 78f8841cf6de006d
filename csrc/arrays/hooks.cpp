// Gets between NumPy's products and their callers. Each function keeps its identity: only the pointer to its
// code in C changes. The one documented hook, on a ufunc's inner loop, sees operands that have been converted
// already, and a single axis of the stack at a time.
#include "arrays/products.h"
#include "platform/system.h"

namespace fasteinsum::arrays {
namespace {

struct Hook {
  const Product& product;
  enum Kind {
    Ufunc,     // by its vectorcall
    Function,  // by the PyMethodDef behind its __array_function__ dispatcher
    Method     // of ndarray, by its PyMethodDef
  } kind;
  int flags = METH_FASTCALL | METH_KEYWORDS;  // that its PyMethodDef must have
  bool may_be_absent = false;                 // from an older NumPy

  PyObject* callable = nullptr;
  void** slot = nullptr;
  void* original = nullptr;
  bool is_on = false;
};

Hook hooks[] = {{kMatmul, Hook::Ufunc},
                {kMatvec, Hook::Ufunc, 0, true},
                {kVecmat, Hook::Ufunc, 0, true},
                {kVecdot, Hook::Ufunc},
                {kDot, Hook::Function},
                {kDot, Hook::Method},
                {kInner, Hook::Function, METH_FASTCALL}};

// Reads (a, b), (a, b, out) and (a, b, out=out). `a` is apart from the `rest`, since it may be a method's
// self. Gives a new reference, or null with an error set, or null alone to pass the call on.
PyObject* try_call(const Hook& hook, PyObject* a, Objects rest, PyObject* names) {
  const size_t named = names ? PyTuple_GET_SIZE(names) : 0, given = rest.size() + named;
  const bool takes_out = &hook.product != &kInner;
  if (!hook.is_on || rest.empty() || given > 1u + takes_out ||
      (named && text_of(PyTuple_GET_ITEM(names, 0)) != "out"))
    return nullptr;
  PyObject* const out = given == 2 && rest.data()[1] != Py_None ? rest.data()[1] : nullptr;
  return for_python([&] { return try_product(hook.product, a, rest[0], out, hook.callable); });
}

template <int Index>
PyObject* hooked(PyObject* self, PyObject* const* arguments, size_t count_and_flag, PyObject* names) {
  const Hook& hook = hooks[Index];
  const Objects given(arguments, PyVectorcall_NARGS(count_and_flag));
  if (hook.kind != Hook::Ufunc && !(hook.flags & METH_KEYWORDS)) names = nullptr;  // it was never passed
  PyObject* const result = hook.kind == Hook::Method ? try_call(hook, self, given, names)
                           : given.empty()           ? nullptr
                                                     : try_call(hook, given[0], given.subspan(1), names);
  if (result || PyErr_Occurred()) return result;
  return reinterpret_cast<vectorcallfunc>(hook.original)(self, arguments, count_and_flag, names);
}

constexpr vectorcallfunc kHooked[std::size(hooks)] = {hooked<0>, hooked<1>, hooked<2>, hooked<3>,
                                                      hooked<4>, hooked<5>, hooked<6>};

void** slot_in(PyMethodDef* method, int flags) {
  const bool is_known = method->ml_flags == flags && platform::is_writable(&method->ml_meth);
  return is_known ? reinterpret_cast<void**>(&method->ml_meth) : nullptr;
}

// Null unless the function is built as we know it.
void** find_slot(const Hook& hook, const py::object& function) {
  PyTypeObject* const type = Py_TYPE(function.ptr());
  if (hook.kind == Hook::Method)
    return type == &PyMethodDescr_Type
               ? slot_in(reinterpret_cast<PyMethodDescrObject*>(function.ptr())->d_method, hook.flags)
               : nullptr;
  if (hook.kind == Hook::Function) {
    const py::object behind = py::getattr(function, "_implementation", py::none());
    return PyCFunction_Check(behind.ptr())
               ? slot_in(reinterpret_cast<PyCFunctionObject*>(behind.ptr())->m_ml, hook.flags)
               : nullptr;
  }
  if (std::string_view(type->tp_name) != "numpy.ufunc" ||
      !PyType_HasFeature(type, Py_TPFLAGS_HAVE_VECTORCALL))
    return nullptr;
  return reinterpret_cast<void**>(reinterpret_cast<char*>(function.ptr()) + type->tp_vectorcall_offset);
}

}  // namespace

std::vector<std::string> hook_products(bool on) {
  const py::object numpy = py::module_::import("numpy");
  std::vector<std::string> unknown;
  for (size_t index = 0; Hook& hook : hooks) {
    void* const ours = reinterpret_cast<void*>(kHooked[index++]);
    hook.is_on = on;
    // If another library has since put its hook around ours, ours stays in place, and passes calls on.
    if (!on && hook.slot && *hook.slot == ours) *std::exchange(hook.slot, nullptr) = hook.original;
    if (!on || hook.slot) continue;
    py::object function =
        py::getattr(hook.kind == Hook::Method ? numpy.attr("ndarray") : numpy, hook.product.name, py::none());
    if (function.is_none() && hook.may_be_absent) continue;
    void** const slot = find_slot(hook, function);
    if (!slot || !*slot) {
      unknown.push_back(std::string(hook.kind == Hook::Method ? "numpy.ndarray." : "numpy.") +
                        hook.product.name);
      continue;
    }
    Py_XSETREF(hook.callable, function.release().ptr());
    hook.original = std::exchange(*(hook.slot = slot), ours);
  }
  return unknown;
}

}  // namespace fasteinsum::arrays
