#include "arrays/own_calls.h"

#include "engine/notes.h"

namespace fasteinsum::arrays {
namespace {

Entry tensor_entry = nullptr;

// A subclass such as astropy's Quantity has an einsum of its own.
bool is_plain_array(PyObject* object) {
  if (PyArray_CheckExact(object) || PyArray_IsScalar(object, Generic)) return true;
  if (!PyArray_Check(object)) return false;
  static PyObject* const kName = PyUnicode_InternFromString("__array_function__");
  const auto hook_of = [](PyTypeObject* type) {
    return owned(PyObject_GetAttr(reinterpret_cast<PyObject*>(type), kName));
  };
  return hook_of(Py_TYPE(object)).is(hook_of(&PyArray_Type));
}

bool may_stand_beside_array(PyObject* object) {
  return is_plain_array(object) || is_sequence(object) || PyFloat_CheckExact(object) ||
         PyLong_CheckExact(object) || PyComplex_CheckExact(object);
}

bool are_arrays(Objects operands) {
  return ranges::all_of(operands, may_stand_beside_array) && ranges::any_of(operands, is_plain_array);
}

py::object try_call(const Call& call) try {
  if (call.operands.empty()) return py::none();
  if (tensor_entry && !PyArray_CheckExact(call.operands[0])) {
    py::object result = owned(tensor_entry(call));
    if (!result.is_none()) return result;
  }
  return are_arrays(call.operands) ? deliver(einsum(call), call.keywords) : py::none();
} catch (const Mistake&) {
  return py::none();
}

}  // namespace

void set_tensor_entry(Entry entry) { tensor_entry = entry; }

py::object try_einsum(Objects args, PyObject* given) {
  Spelled spelled(args);
  Keywords keywords;
  if (!spelled.is_read() || !keywords.read(given)) return py::none();
  spelled.unpack_operand_list();
  return try_call({spelled.equation, spelled.operands, keywords});
}

Prepared::Prepared(std::string equation, std::vector<Sizes> shapes, py::dict keywords)
    : equation_(std::move(equation)), shapes_(std::move(shapes)), given_(std::move(keywords)) {
  if (!keywords_.read(given_.ptr())) throw py::value_error("only Python can read these keywords");
}

py::object Prepared::try_call(Objects operands, PyObject* given) const {
  if (is_profiled()) return py::none();
  if (!given) return arrays::try_call({equation_, operands, keywords_, &shapes_});
  Py_ssize_t known = 0;
  for (const char* name : {"out", "alpha", "beta"}) known += PyDict_GetItemString(given, name) != nullptr;
  Keywords keywords = keywords_;
  if (known != PyDict_GET_SIZE(given) || !keywords.read(given)) return py::none();
  return arrays::try_call({equation_, operands, keywords, &shapes_});
}

}  // namespace fasteinsum::arrays
