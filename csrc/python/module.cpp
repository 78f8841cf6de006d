// The bindings. python/fasteinsum/_C.pyi documents each function.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <pybind11/complex.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "cpu/best_terms.h"
#include "cpu/scratch.h"
#include "cpu/sets.h"
#include "device/devices.h"
#include "device/host.h"
#include "device/pages.h"
#include "python/arrays.h"
#include "torch/entry.h"
#include "torch/overrides.h"
#include "torch/strides.h"

namespace fasteinsum::bindings {
namespace {

using Objects = std::span<PyObject* const>;

Tensors tensors_of(Objects objects) {
  Tensors tensors;
  for (PyObject* object : objects) tensors.push_back(THPVariable_Unpack(object));
  return tensors;
}

const char* python_obstacle(Objects objects) {
  if (at::impl::torch_function_mode_enabled()) return "a torch function mode";
  const auto is_plain = [](PyObject* object) { return THPVariable_CheckExact(object); };
  return std::ranges::all_of(objects, is_plain) ? nullptr
                                                : "a tensor subclass, or an operand that is no tensor";
}

Options options_from(py::handle optimize, std::optional<at::ScalarType> type) {
  const std::optional<Order> order = order_from(optimize.ptr());
  TORCH_CHECK_TYPE(order, "optimize must be False, a strategy's name or a path");
  return {*order, type ? element_of(*type) : std::nullopt};
}

Scaling scaling_of(py::handle alpha, py::handle beta) {
  const auto whole = [](py::handle x) {
    return PyLong_Check(x.ptr()) ? int64_t(PyLong_AsUnsignedLongLongMask(x.ptr())) : 0;
  };
  return Scaling{alpha.cast<std::complex<double>>(), beta.cast<std::complex<double>>(), whole(alpha),
                 whole(beta)};
}

// From None, or from Python's two numbers.
std::optional<Scaling> scaling_from(py::handle factors) {
  if (factors.is_none()) return std::nullopt;
  return std::apply(scaling_of, factors.cast<std::pair<py::object, py::object>>());
}

// The `try_` functions are written against the C API: pybind11's dispatch would double the time of a tiny
// call. They give None for a call that Python has to look at, which includes a mistake.
template <PyObject* (*Try)(Objects), Py_ssize_t Count>
PyObject* fast_call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == Count && PyTuple_Check(arguments[0]), "wrong arguments");
  try {
    return interpreter->is_observing ? Py_NewRef(Py_None) : Try({arguments, size_t(count)});
  } catch (const Mistake&) {
    Py_RETURN_NONE;
  }
  END_HANDLE_TH_ERRORS
}

PyObject* try_with(Objects arguments, Options&& options) {
  const Objects args = items_of(arguments[0]);
  if (args.size() < 2) Py_RETURN_NONE;
  const Objects operands = args.size() == 2 && is_sequence(args[1]) ? items_of(args[1]) : args.subspan(1);
  if (operands.empty() || python_obstacle(operands)) Py_RETURN_NONE;
  const auto equation = text_of(args[0]);
  std::optional<Order> order = order_from(arguments[1]);
  Tensors tensors = tensors_of(operands);
  if (!equation || !order || obstacle(tensors)) Py_RETURN_NONE;
  // Python has to see to checkpointing.
  if (needs_gradient(tensors) && at::SavedTensorDefaultHooks::get_hooks()) Py_RETURN_NONE;
  std::optional<py::gil_scoped_release> released;
  options.order = std::move(*order);
  at::Tensor result = fasteinsum::einsum(*equation, tensors, options, [&] { released.emplace(); });
  released.reset();
  return THPVariable_Wrap(std::move(result));  // which is None for no tensor
}

PyObject* try_tensors(Objects arguments) { return try_with(arguments, {}); }

PyObject* try_into(Objects arguments) {
  const auto is_real = [](PyObject* x) {
    int overflow = 0;
    return PyFloat_CheckExact(x) ||
           (PyLong_CheckExact(x) && (PyLong_AsLongAndOverflow(x, &overflow), !overflow));
  };
  if (!THPVariable_CheckExact(arguments[2]) || !std::ranges::all_of(arguments.subspan(3), is_real))
    Py_RETURN_NONE;
  const at::Tensor& out = THPVariable_Unpack(arguments[2]);
  if (!out.is_floating_point() && !out.is_complex()) Py_RETURN_NONE;
  const Scaling scaling = scaling_of(arguments[3], arguments[4]);
  const bool scales = scaling.alpha != 1.0 || scaling.beta != 0.0;
  return try_with(arguments, {.out = &out, .out_or_nothing = true, .scaling = scales ? &scaling : nullptr});
}

PyObject* try_einsum(Objects arguments) {
  const Objects args = items_of(arguments[0]);
  if (args.size() < 2 || !arrays::is_array(args[1])) return try_tensors(arguments);
  const auto equation = text_of(args[0]);
  std::optional<Order> order = order_from(arguments[1]);
  return equation && order ? arrays::einsum(*equation, args.subspan(1), {std::move(*order)})
                           : Py_NewRef(Py_None);
}

PyObject* out_from(PyObject* out) { return out == Py_None ? nullptr : out; }

PyObject* try_numpy(Objects arguments) {
  const Objects args = items_of(arguments[0]);
  const auto equation = args.size() < 2 ? std::nullopt : text_of(args[0]);
  if (!equation || !arrays::is_spelled_for_numpy(*equation)) Py_RETURN_NONE;
  if (args.size() > 3 && arrays::is_half(args[1])) Py_RETURN_NONE;
  const auto layout = arrays::Layout(std::clamp(PyLong_AsLong(arguments[2]), 0L, 2L));
  return arrays::einsum(*equation, args.subspan(1),
                        {{}, layout, out_from(arguments[1]), int(PyLong_AsLong(arguments[3]))});
}

py::object einsum_arrays(std::string_view equation, const py::tuple& operands, py::handle optimize,
                         py::handle out, int layout, int most_threads, py::handle scaling) try {
  const arrays::Options options = {options_from(optimize, std::nullopt).order, arrays::Layout(layout),
                                   out_from(out.ptr()), most_threads, scaling_from(scaling)};
  return py::reinterpret_steal<py::object>(arrays::einsum(equation, items_of(operands.ptr()), options));
} catch (const Mistake& mistake) {
  raise_as_einsum_error(mistake);
}

at::Tensor einsum(std::string_view equation, const std::vector<at::Tensor>& operands, py::handle optimize,
                  std::optional<at::ScalarType> out_dtype, const std::optional<at::Tensor>& out,
                  py::handle scaling, int semiring) try {
  Tensors tensors(operands.begin(), operands.end());
  Options options = options_from(optimize, out_dtype);
  const std::optional<Scaling> factors = scaling_from(scaling);
  options.out = out ? &*out : nullptr, options.scaling = factors ? &*factors : nullptr;
  options.semiring = Semiring(semiring);
  std::optional<py::gil_scoped_release> released;
  return fasteinsum::einsum(equation, tensors, options, [&] { released.emplace(); });
} catch (const Mistake& mistake) {
  raise_as_einsum_error(mistake);
}

py::dict describe(std::string_view equation, const std::vector<at::Tensor>& tensors, py::handle optimize,
                  std::optional<at::ScalarType> out_dtype, const std::string& device) try {
  for (const at::Tensor& tensor : tensors)
    TORCH_CHECK_TYPE(element_of(tensor.scalar_type()), "fasteinsum has no kernels for ",
                     tensor.scalar_type());
  const Options options = options_from(optimize, out_dtype);
  std::vector<PlanRow> rows;
  const SharedPlan plan =
      describe_call(equation, operands_of(tensors), options.order,
                    {.device = c10::Device(device), .type = options.type, .is_described = true}, rows);
  py::list steps;
  for (const PlanRow& row : rows) {
    steps.append(py::make_tuple(row.terms, row.kernel, row.batch_m_n_k, row.slices, row.launches,
                                row.copied_bytes, row.live_bytes, row.scratch_bytes, row.sharing.cycles,
                                row.sharing.threads, row.sharing.busiest));
  }
  using py::literals::operator""_a;
  return py::dict("steps"_a = steps, "path"_a = plan->path, "strides"_a = plan->strides,
                  "dtype"_a = scalar_type_of(plan->type), "is_view"_a = plan->is_view());
} catch (const Mistake& mistake) {
  raise_as_einsum_error(mistake);
}

at::Tensor best_terms(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor left = a.contiguous(), right = b.contiguous();
  check_storage(left), check_storage(right);
  const int64_t shape[] = {a.size(0), a.size(1), b.size(2)};
  const at::Tensor indices = allocate(shape, contiguous_strides(shape), Element::I64, c10::kCPU);
  cpu::find_best_terms({*element_of(a.scalar_type()), left.const_data_ptr(), right.const_data_ptr(),
                        indices.mutable_data_ptr<int64_t>(), shape[0], shape[1], a.size(2), shape[2]},
                       host_machine());
  return indices;
}

void cache_clear() { clear_caches(), release_spare_pages(), cpu::Scratch::release_all(); }

using Processor = std::tuple<std::string, int64_t, int64_t, int64_t>;  // as `machine` gives it

cpu::Machine machine_of(const Processor& processor) {
  const auto& [name, l1, l2, l3] = processor;
  const auto set = std::ranges::find(cpu::kInstructionSets, name, &cpu::InstructionSet::name);
  TORCH_CHECK_VALUE(set != std::end(cpu::kInstructionSets), "there is no such instruction set");
  return {cpu::Isa(set - cpu::kInstructionSets), {l1, l2, l3}, 1, host_machine().pool};
}

void set_switches(bool aten_on_cpu, const std::optional<std::string>& kernel,
                  const std::optional<std::string>& lower_as, bool aten_leads,
                  const std::optional<Processor>& processor) {
  const auto row = std::ranges::find(cpu::kKernels, kernel.value_or(""), &cpu::KernelRow::name);
  TORCH_CHECK_VALUE(!kernel || row != cpu::kKernels.end(), "there is no such kernel");
  switches() = {aten_on_cpu, kernel ? &*row : nullptr,
                lower_as ? std::optional(c10::Device(*lower_as).type()) : std::nullopt,
                processor ? std::optional(machine_of(*processor)) : std::nullopt, aten_leads};
  tuning_epoch = 0;
  cache_clear();
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  const auto method = [](const char* name, auto* function) {
    return PyMethodDef{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL,
                       nullptr};
  };
  static PyMethodDef fast[] = {method("try_einsum", fast_call<try_einsum, 2>),
                               method("try_tensors", fast_call<try_tensors, 2>),
                               method("try_into", fast_call<try_into, 5>),
                               method("try_numpy", fast_call<try_numpy, 4>),
                               {}};
  arrays::import_numpy();
  if (PyModule_AddFunctions(module.ptr(), fast) != 0) throw py::error_already_set();

  module.def("einsum", torch::wrap_pybind_function(einsum), py::arg("equation"), py::arg("operands"),
             py::arg("optimize"), py::arg("out_dtype"), py::arg("out"), py::arg("scaling") = py::none(),
             py::arg("semiring") = 0);
  module.def("best_terms", best_terms, py::call_guard<py::gil_scoped_release>());
  module.def("einsum_arrays", torch::wrap_pybind_function(einsum_arrays));
  module.def("describe", torch::wrap_pybind_function(describe));
  module.def("obstacle", [](const py::tuple& operands) {
    const char* found = python_obstacle(items_of(operands.ptr()));
    return found ? found : obstacle(tensors_of(items_of(operands.ptr())));
  });
  module.def("is_transformed",
             [](const std::vector<at::Tensor>& operands) { return is_transformed(operands); });
  module.def("override_aten", override_aten);
  module.def("stand_aside", stand_aside);
  module.def("is_spelled_for_numpy", arrays::is_spelled_for_numpy);
  module.def("may_write_into", [](py::handle out, const std::vector<at::Tensor>& operands) {
    return THPVariable_CheckExact(out.ptr()) && may_write_into(THPVariable_Unpack(out.ptr()), operands);
  });
  module.def("divert", divert);
  module.def("runs_natively",
             [](const std::string& device) { return runs_natively(c10::Device(device).type()); });
  module.def("start_tuning", start_tuning);
  module.def("bind_step", bind_step);
  module.def("set_planner", set_planner);
  module.def("set_switches", set_switches, py::arg("aten_on_cpu"), py::arg("kernel") = py::none(),
             py::arg("lower_as") = py::none(), py::arg("aten_leads") = false,
             py::arg("processor") = py::none());
  module.def("poison_new_tensors", [](bool on) { poisons_new_tensors = on; });
  module.def("end_idle_threads", end_idle_threads);
  module.def("pause_page_reuse", pause_page_reuse);
  module.def("cache_clear", cache_clear);
  module.def("cache_info", [] {
    const CacheInfo info = cache_info();
    return std::tuple(info.hits, info.misses, info.maxsize, info.currsize);
  });
  module.def("machine", [] {
    const cpu::Machine machine = host_machine();
    return std::tuple(cpu::kInstructionSets[int(machine.isa)].name, machine.caches.l1, machine.caches.l2,
                      machine.caches.l3);
  });
  py::list kernels;
  for (const cpu::KernelRow& row : cpu::kKernels) kernels.append(row.name);
  module.attr("KERNELS") = kernels;
  module.attr("SUITS_PROCESSOR") = cpu::is_built(host_machine().isa);
}

}  // namespace fasteinsum::bindings
