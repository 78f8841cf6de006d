// The module for tensors, and calls as Python makes them. python/fasteinsum/_extension/_C.pyi documents each
// function.
#include "torch/entry.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "engine/caches.h"
#include "engine/run.h"
#include "python/planner.h"
#include "torch/attention/entry.h"
#include "torch/autograd/semirings/operators.h"
#include "torch/binding.h"
#include "torch/devices/triton.h"
#include "torch/overrides/choice.h"
#include "torch/overrides/dispatcher.h"
#include "torch/sparse/entry.h"
#include "torch/sparse/matrix_product.h"
#include "torch/sparse/unpacking.h"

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
  if (tensors[0].is_cpu() && einsum_has_rival() && torch_takes_as_it_is(spelled.equation, tensors)) {
    note_fallback(kRival);
    return left_to_torch();
  }
  py::object result = run_without_gil(spelled.equation, tensors, {.spelling = spellings::kTorchEinsum});
  return result.is_none() ? left_to_torch() : result;
}

// This kind of error can cross from autograd's threads to the caller's.
void throw_python_error() {
  python_error raised;
  raised.persist();
  throw raised;
}

namespace {

// A mistake gives None, so that Python words it.
template <class Body>
PyObject* for_python(const Body& body) {
  HANDLE_TH_ERRORS
  try {
    return body().release().ptr();
  } catch (const Mistake&) {
    Py_RETURN_NONE;
  }
  END_HANDLE_TH_ERRORS
}

PyObject* tensor_entry(const Call& call) {
  return for_python([&] { return call_from_python(call); });
}

PyObject* try_torch(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 1 || !PyTuple_Check(arguments[0])) return PyErr_Format(PyExc_TypeError, "wrong arguments");
  return for_python([&] { return torch_einsum(items_of(arguments[0])); });
}

py::object checked_einsum(std::string_view equation, const py::tuple& operands, const py::dict& given) try {
  Keywords keywords;
  if (!keywords.read(given.ptr())) return py::none();
  return call_from_python({equation, items_of(operands.ptr()), keywords, nullptr, true});
} catch (const Mistake& mistake) {
  raise_as_einsum_error(mistake);
}

py::dict describe_on(std::string_view equation, const py::sequence& operands, const py::dict& keywords,
                     const std::string& device) {
  return with_torchs_errors([&] {
    Request request = request_on(c10::Device(device));
    request.spelling = spellings::kOwnOnTensors;
    return describe(tensor_binding(), equation, operands, keywords, request);
  });
}

at::Tensor sparse_from_python(const py::capsule& expression, const py::tuple& operands,
                              const py::dict& given) try {
  Keywords keywords;
  const SparseExpression& prepared = *expression.get_pointer<SparseExpression>();
  constexpr const char* kMisfit = "a sparse call cannot have these operands or options";
  if (!ranges::all_of(items_of(operands.ptr()), is_tensor) || !keywords.read(given.ptr()))
    throw Mistake(kMisfit);
  Tensors tensors = tensors_of(items_of(operands.ptr()));
  if (tensors.size() < prepared.operand_count()) unpack_sparse(tensors);
  // A repeated call counts on this to notice an operand with other sparse axes.
  if (tensors.size() != prepared.operand_count()) throw Mistake(kMisfit);
  GilRelease gil;
  return sparse_einsum(prepared, tensors, {keywords.semiring, keywords.memory_limit}, [&] { gil.release(); });
} catch (const Mistake& mistake) {
  raise_as_einsum_error(mistake);
}

// None unless the operands are plain tensors on the CPU, of which our kernels are to compute the attention.
std::optional<at::Tensor> attention_from_python(std::string_view equation, const py::tuple& given,
                                                std::optional<double> scale, int causal) {
  if (has_override(items_of(given.ptr()))) return std::nullopt;
  const Tensors operands = tensors_of(items_of(given.ptr()));
  if (obstacle(operands) || !runs_natively(hardware_of(operands[0].device().type()))) return std::nullopt;
  const AttentionProblem problem = {equation, operands, {scale, causal}};
  GilRelease gil;
  gil.release();
  if (needs_gradient(operands) || is_transformed(operands)) return std::get<0>(call_attention(problem));
  RECORD_FUNCTION("fasteinsum::attention", profiled_inputs(equation, operands));
  return with_einsum_errors(
      [&] { return with_torchs_errors([&] { return std::get<0>(compute_attention(problem, false)); }); });
}

at::Tensor semiring_step(std::string_view equation, const std::vector<at::Tensor>& operands,
                         std::string_view name, std::string_view dtype) {
  const auto expression = parse(equation, operands);
  GilRelease gil;
  gil.release();
  return contract_in_semiring(*expression, operands, semiring_named(name).value(),
                              element_named(dtype).value());
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("SUITS_PROCESSOR") = adopt_torchs_settings();
  clear_caches();  // of plans for another instruction set
  module.attr("ENTRY") = py::capsule(reinterpret_cast<const void*>(tensor_entry));
  define_fast(module, "try_torch", try_torch);
  module.def("einsum", torch::wrap_pybind_function(checked_einsum));
  module.def("describe", torch::wrap_pybind_function(describe_on));
  module.def("semiring_step", torch::wrap_pybind_function(semiring_step));
  module.def("sparse_einsum", torch::wrap_pybind_function(sparse_from_python));
  module.def("pattern_of_product", torch::wrap_pybind_function_no_gil(pattern_of_product));
  module.def("missing_values", torch::wrap_pybind_function_no_gil(missing_values));
  module.def("obstacle", [](const py::tuple& operands) { return python_obstacle(items_of(operands.ptr())); });
  module.def("is_traced", [] { return obstacle({}) != nullptr; });
  module.def("is_transformed",
             [](const std::vector<at::Tensor>& operands) { return is_transformed(operands); });
  module.def("einsum_has_rival", einsum_has_rival);
  module.def("override_aten", override_aten);
  module.def("override_matmul", override_matmul);
  module.def("override_convolutions", override_convolutions);
  module.def("override_attention", override_attention);
  module.def("attention", torch::wrap_pybind_function(attention_from_python));
  module.def("takes_matmul", [](const at::Tensor& left, const at::Tensor& right) {
    if (left.dim() == 0 || right.dim() == 0) return false;
    const bool is_stack = right.dim() > 2;
    const at::Tensor rows =
        is_stack || left.dim() + right.dim() == 2 ? left : left.reshape({-1, left.size(-1)});
    const Spelling spelling = is_stack ? spellings::kMatmul : spellings::kProduct;
    Decision decision;
    return may_gain_on_torch(decision, rows, right, {spelling}) &&
           plan_gains(decision, rows, right, spelling);
  });
  module.def("set_planner", set_planner);
  module.def("start_tuning", triton::start_tuning);
  module.def("bind_step", triton::bind_step);
  module.def("end_idle_threads", end_idle_threads);
}

}  // namespace fasteinsum
