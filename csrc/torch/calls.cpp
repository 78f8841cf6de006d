#include "torch/calls.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "engine/notes.h"

namespace fasteinsum {
namespace {

bool is_tensor(PyObject* object) {
  return THPVariable_CheckExact(object) ||
         PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

// Whether __torch_function__ gets the call first. It usually hands it back, with itself turned off.
bool has_override(Objects operands) {
  if (at::impl::torch_function_mode_enabled()) return true;
  const auto is_plain = [](PyObject* object) { return THPVariable_CheckExact(object); };
  if (ranges::all_of(operands, is_plain)) return false;
  return at::impl::PythonTorchFunctionTLS::get_disabled_state() == at::impl::ENABLED ||
         !ranges::all_of(operands, is_tensor);
}

Tensors tensors_of(Objects objects) {
  Tensors tensors;
  for (PyObject* object : objects) tensors.push_back(THPVariable_Unpack(object));
  return tensors;
}

// A plan names its dtype.
std::optional<Element> element_from(PyObject* dtype, bool may_be_name) {
  if (THPDtype_Check(dtype)) return element_of(reinterpret_cast<THPDtype*>(dtype)->scalar_type);
  return may_be_name ? element_named(text_of(dtype).value_or("")) : std::nullopt;
}

bool holds_operands(Element type, at::TensorList operands) {
  return ranges::all_of(
      operands, [&](const at::Tensor& x) { return promoted(type, *element_of(x.scalar_type())) == type; });
}

py::object run_without_gil(std::string_view equation, Tensors& tensors, const Options& options) {
  Answer result;
  {
    GilRelease gil;
    result = einsum(equation, tensors, options, [&] { gil.release(); });
  }
  return result ? owned(THPVariable_Wrap(std::move(*result))) : py::none();
}

// Python has routes for what torch.einsum would refuse, for DTensors, and for symbolic sizes.
bool torch_takes_as_it_is(std::string_view equation, at::TensorList operands) {
  const auto is_usual = [&](const at::Tensor& operand) {
    return operand.dtype() == operands[0].dtype() && !operand.key_set().has(c10::DispatchKey::Python);
  };
  return is_plainly_spelled(equation) && operands[0].scalar_type() != at::kBool &&
         ranges::all_of(operands, is_usual);
}

bool may_be_sharded(PyObject* object) {
  return is_tensor(object) && THPVariable_Unpack(object).key_set().has(c10::DispatchKey::Python);
}

py::object left_to_torch() { return py::reinterpret_borrow<py::object>(Py_NotImplemented); }

}  // namespace

const char* python_obstacle(Objects operands) {
  if (at::impl::torch_function_mode_enabled()) return "a torch function mode";
  return has_override(operands) ? "a tensor subclass, or an operand that is no tensor"
                                : obstacle_to_call(tensors_of(operands));
}

py::object call_from_python(const Call& call) {
  const bool is_checked = call.is_checked;
  const Keywords& keywords = call.keywords;
  if (!is_checked && has_override(call.operands)) return py::none();
  if (keywords.out && !THPVariable_CheckExact(keywords.out)) return py::none();
  Tensors tensors = tensors_of(call.operands);
  if (!is_checked && obstacle_to_call(tensors)) return py::none();
  if (call.shapes && !call.has_its_shapes(TensorOperands(tensors))) return py::none();
  Options options = {.keywords = &keywords,
                     .out = keywords.out ? &THPVariable_Unpack(keywords.out) : nullptr};
  if (keywords.dtype) {
    options.type = element_from(keywords.dtype, is_checked || call.shapes);
    if (!options.type || !(is_checked || holds_operands(*options.type, tensors))) return py::none();
  }
  return run_without_gil(call.equation, tensors, options);
}

py::object torch_einsum(Objects args) {
  Spelled spelled(args);
  spelled.unpack_operand_list();
  if (!spelled.is_read()) return py::none();
  if (has_override(spelled.operands))
    return ranges::all_of(spelled.operands, may_be_sharded) ? py::none() : left_to_torch();
  Tensors tensors = tensors_of(spelled.operands);
  if (const char* found = obstacle_to_call(tensors)) {
    if (!torch_takes_as_it_is(spelled.equation, tensors)) return py::none();
    note_fallback(found);
    return left_to_torch();
  }
  py::object result = run_without_gil(spelled.equation, tensors, {.spelling = spellings::kTorchEinsum});
  return result.is_none() ? left_to_torch() : result;
}

}  // namespace fasteinsum
