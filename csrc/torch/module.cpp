// The module for tensors. python/fasteinsum/_extension/_C.pyi documents each function.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "engine/caches.h"
#include "python/description.h"
#include "torch/calls.h"
#include "torch/devices.h"
#include "torch/dispatcher.h"
#include "torch/host.h"
#include "torch/matmul/choice.h"
#include "torch/matmul/overrides.h"
#include "torch/overrides.h"
#include "torch/semirings/step.h"
#include "torch/triton/tuning.h"

namespace fasteinsum {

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
  module.def("obstacle", [](const py::tuple& operands) { return python_obstacle(items_of(operands.ptr())); });
  module.def("is_transformed",
             [](const std::vector<at::Tensor>& operands) { return is_transformed(operands); });
  module.def("override_aten", override_aten);
  module.def("override_matmul", override_matmul);
  module.def("takes_matmul", [](const at::Tensor& left, const at::Tensor& right) {
    return right.dim() > 2 && left.dim() > 0 && gains_on_torch(left, right, spellings::kMatmul, false);
  });
  module.def("stand_aside", stand_aside);
  module.def("set_planner", set_planner);
  module.def("start_tuning", triton::start_tuning);
  module.def("bind_step", triton::bind_step);
  module.def("end_idle_threads", end_idle_threads);
}

}  // namespace fasteinsum
