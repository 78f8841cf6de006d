// The Python face of the engine. python/fasteinsum/_C.pyi documents each function.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/record_function.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "cpu/scratch.h"
#include "runtime/execute.h"
#include "runtime/host.h"
#include "runtime/pages.h"
#include "runtime/tensors.h"

namespace fasteinsum {
namespace {

// Python's half of planning. The references are never dropped.
struct Planner {
  py::handle consult, error;
  py::handle flag_scopes;  // the dicts in which torch.backends.opt_einsum keeps its flags
} planner;

bool diverted = false;

constexpr double kCyclesToReleaseGil = 5e4;

using Operands = c10::SmallVector<Operand, 6>;

std::string_view text_of(PyObject* string) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(string, &size);
  if (!text) throw python_error();
  return {text, size_t(size)};
}

std::span<PyObject* const> items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), size_t(PySequence_Fast_GET_SIZE(sequence))};
}

bool is_sequence(PyObject* object) { return PyTuple_CheckExact(object) || PyList_CheckExact(object); }

PyObject* backend_flag(PyObject* name) {
  for (PyObject* scope : items_of(planner.flag_scopes.ptr())) {
    if (PyObject* value = PyDict_GetItem(scope, name)) return value;
  }
  return Py_None;
}

// What "auto" stands for under torch.backends.opt_einsum.
PyObject* resolve_optimize(PyObject* optimize, size_t operands) {
  static PyObject* const kEnabled = PyUnicode_InternFromString("enabled");
  static PyObject* const kStrategy = PyUnicode_InternFromString("strategy");
  if (!PyUnicode_CheckExact(optimize) || text_of(optimize) != "auto") return optimize;
  if (operands <= 2 || PyObject_IsTrue(backend_flag(kEnabled)) != 1) return Py_False;
  return backend_flag(kStrategy);
}

// Returns false for anything that only Python can compare, such as a PathOptimizer.
bool add_optimize(Key& key, PyObject* optimize) {
  key.add(optimize == Py_False ? 0 : PyUnicode_CheckExact(optimize) ? 1 : 2);
  if (optimize == Py_False) return true;
  if (PyUnicode_CheckExact(optimize)) return key.add_text(text_of(optimize)), true;
  if (!is_sequence(optimize)) return false;
  key.add(items_of(optimize).size());
  for (PyObject* step : items_of(optimize)) {
    if (!is_sequence(step)) return false;
    key.add(items_of(step).size());
    for (PyObject* position : items_of(step)) {
      int overflow = 0;
      if (!PyLong_CheckExact(position)) return false;
      key.add(PyLong_AsLongLongAndOverflow(position, &overflow));
    }
  }
  return true;
}

py::tuple shapes_of(const Operands& operands) {
  py::tuple shapes(operands.size());
  for (size_t i = 0; i < operands.size(); ++i)
    shapes[i] = py::tuple(py::cast(Sizes(operands[i].sizes.begin(), operands[i].sizes.end())));
  return shapes;
}

// Whether torch's dtype may depend on more than the operands' dtypes; Python has the rule.
bool dtype_is_in_doubt(const Operands& operands, const Sizes& sizes) {
  const Element common = common_type(operands);
  const auto differs = [&](const Operand& operand) { return operand.type != common; };
  return common < Element::I64 || (std::ranges::any_of(operands, differs) && std::ranges::count(sizes, 0));
}

std::shared_ptr<const Plan> make_plan(py::handle equation, const Operands& operands, py::handle optimize,
                                      Request request, std::vector<PlanRow>* rows = nullptr) try {
  std::vector<Path> paths;
  const auto consult = [&] {
    std::vector<at::ScalarType> dtypes;
    for (const Operand& operand : operands) dtypes.push_back(scalar_type_of(operand.type));
    auto [terms, rank, labels, proposed, contiguous, dtype] =
        planner.consult(equation, shapes_of(operands), dtypes, optimize, runs_natively(request.device))
            .cast<std::tuple<std::vector<Labels>, int, int, std::vector<Path>, bool, at::ScalarType>>();
    paths = std::move(proposed);
    if (contiguous) request.layout = Request::Layout::Exact;
    if (!request.type) request.type = element_of(dtype);
    return std::make_shared<Expression>(Expression{std::move(terms), rank, labels});
  };
  Key key;
  key.add_text(text_of(equation.ptr()));
  for (const Operand& operand : operands) key.add(operand.sizes.size());
  auto expression = caches().expressions.get(key, consult);
  Sizes sizes;
  const bool fits = bind_sizes(*expression, operands, sizes);
  if (paths.empty()) {
    if (fits && operands.size() <= 2 && optimize.ptr() == Py_False && !dtype_is_in_doubt(operands, sizes))
      return std::make_shared<Plan>(expression, operands, sizes, Path(operands.size() - 1, {0, 1}), request,
                                    rows);
    consult();
  }
  if (paths.size() == 1) return std::make_shared<Plan>(expression, operands, sizes, paths[0], request, rows);
  // Only a compiled plan has a price.
  const bool stepwise = std::exchange(request.stepwise, false);
  std::shared_ptr<const Plan> best;
  for (const Path& path : paths) {
    auto plan = std::make_shared<Plan>(expression, operands, sizes, path, request);
    if (!best || plan->cycles() < best->cycles()) best = std::move(plan);
  }
  request.stepwise = stepwise;
  return stepwise || rows ? std::make_shared<Plan>(expression, operands, sizes, best->path(), request, rows)
                          : best;
} catch (const std::length_error& past_a_limit) {
  PyErr_SetString(planner.error.ptr(), past_a_limit.what());
  throw python_error();
}

const char* call_obstacle(std::span<PyObject* const> objects) {
  if (at::impl::torch_function_mode_enabled()) return "a torch function mode";
  if (const char* obstacle = thread_obstacle()) return obstacle;
  for (PyObject* object : objects) {
    if (!THPVariable_CheckExact(object)) return "a tensor subclass, or an operand that is no tensor";
    if (const char* obstacle =
            tensor_obstacle(THPVariable_Unpack(object), THPVariable_Unpack(objects[0]).device()))
      return obstacle;
  }
  return nullptr;
}

std::optional<Element> element_from(py::handle dtype) {
  return dtype.is_none() ? std::nullopt : element_of(reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type);
}

struct Call {
  PyObject* equation;
  std::span<PyObject* const> operands;
  PyObject* optimize;
  bool approved = false;  // by Python, which has seen to checkpointing and to the options
  std::optional<Element> type = std::nullopt;
  const at::Tensor* out = nullptr;
};

// An undefined tensor leaves the call to Python.
at::Tensor run(const Call& call) {
  Tensors tensors;
  for (PyObject* object : call.operands) tensors.push_back(THPVariable_Unpack(object));
  const bool differentiable = needs_gradient(tensors);
  if (differentiable && !call.approved && at::SavedTensorDefaultHooks::get_hooks()) return {};
  Key key;
  PyObject* optimize = resolve_optimize(call.optimize, tensors.size());
  if (!add_optimize(key, optimize)) return {};

  RECORD_FUNCTION("fasteinsum::einsum",
                  std::vector<c10::IValue>({std::string(text_of(call.equation)), at::TensorList(tensors)}));
  const std::optional<at::ScalarType> lowered = apply_autocast(tensors);
  const Request request = {
      .device = tensors[0].device().type(), .type = call.type, .stepwise = differentiable || lowered};
  key.add_text(text_of(call.equation));
  request.add_to(key);
  Operands operands;
  for (const at::Tensor& tensor : tensors) key.add_operand(operands.emplace_back(operand_of(tensor)));
  const auto plan =
      caches().calls.get(key, [&] { return make_plan(call.equation, operands, optimize, request); });

  if (plan->is_view()) return view_of(*plan, tensors[0]);
  std::optional<py::gil_scoped_release> released;
  if (plan->cycles() >= kCyclesToReleaseGil) released.emplace();
  if (request.stepwise) return run_stepwise(*plan, tensors, request, lowered);
  return call.out && try_run_into(*plan, tensors, *call.out) ? *call.out : plan->run(tensors);
}

// Written against the C API: pybind11's dispatch would double the time of a tiny call.
PyObject* try_einsum(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyTuple_Check(arguments[0]), "try_einsum takes a tuple and an optimize");
  const std::span<PyObject* const> args = items_of(arguments[0]);
  if (diverted || args.size() < 2 || !PyUnicode_Check(args[0])) Py_RETURN_NONE;
  const auto operands = args.size() == 2 && is_sequence(args[1]) ? items_of(args[1]) : args.subspan(1);
  if (operands.empty() || call_obstacle(operands)) Py_RETURN_NONE;
  if (!PyUnicode_IS_ASCII(args[0]) && !PyUnicode_AsUTF8(args[0])) return PyErr_Clear(), Py_NewRef(Py_None);
  return THPVariable_Wrap(run({args[0], operands, arguments[1]}));
  END_HANDLE_TH_ERRORS
}

at::Tensor einsum(const py::str& equation, const py::tuple& operands, py::handle optimize,
                  py::handle out_dtype, const std::optional<at::Tensor>& out) {
  TORCH_CHECK_TYPE(operands.size() > 0 && std::ranges::all_of(items_of(operands.ptr()), THPVariable_Check),
                   "einsum takes tensors");
  return run({equation.ptr(), items_of(operands.ptr()), optimize.ptr(), true, element_from(out_dtype),
              out ? &*out : nullptr});
}

py::dict describe(const py::str& equation, const std::vector<at::Tensor>& tensors, py::handle optimize,
                  py::handle out_dtype, const std::string& device) {
  Operands operands;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(element_of(tensor.scalar_type()), "fasteinsum has no kernels for ",
                     tensor.scalar_type());
    operands.push_back(operand_of(tensor));
  }
  std::vector<PlanRow> rows;
  const auto plan = make_plan(equation, operands, resolve_optimize(optimize.ptr(), operands.size()),
                              {c10::Device(device).type(), element_from(out_dtype)}, &rows);
  py::list steps;
  for (const PlanRow& row : rows) {
    steps.append(py::make_tuple(row.terms, row.kernel, row.batch_m_n_k, row.slices, row.launches,
                                row.copied_bytes, row.live_bytes, row.scratch_bytes));
  }
  using py::literals::operator""_a;
  return py::dict("steps"_a = steps, "path"_a = plan->path(), "strides"_a = plan->strides().vec(),
                  "dtype"_a = scalar_type_of(plan->type()), "is_view"_a = plan->is_view());
}

void clear_caches() {
  caches().expressions.clear(), caches().calls.clear(), caches().steps.clear(), release_spare_pages();
  cpu::Scratch::release_all();
}

void check_signals() {
  // Taking the GIL can mean a wait of 5 ms.
  constexpr std::chrono::milliseconds kInterval(100);
  thread_local std::chrono::steady_clock::time_point next;
  const auto now = std::chrono::steady_clock::now();
  if (now < next) return;
  next = now + kInterval;
  const py::gil_scoped_acquire held;
  if (PyErr_CheckSignals() == 0) return;
  python_error error;
  error.persist();
  throw error;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  static PyMethodDef fast[] = {
      {"try_einsum", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(try_einsum)), METH_FASTCALL,
       nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), fast) != 0) throw py::error_already_set();
  poll_interrupt = check_signals;

  module.def("einsum", torch::wrap_pybind_function(einsum));
  module.def("describe", torch::wrap_pybind_function(describe));
  module.def("obstacle", [](const py::tuple& operands) { return call_obstacle(items_of(operands.ptr())); });
  module.def("divert", [](bool on) { diverted = on; });
  module.def("runs_natively",
             [](const std::string& device) { return runs_natively(c10::Device(device).type()); });
  module.def("set_planner", [](py::object consult, py::object error, py::tuple flag_scopes) {
    planner = {consult.release(), error.release(), flag_scopes.release()};
  });
  module.def(
      "set_switches",
      [](bool aten_on_cpu, int forced_candidate, const std::optional<std::string>& lower_as) {
        switches() = {aten_on_cpu, forced_candidate,
                      lower_as ? std::optional(c10::Device(*lower_as).type()) : std::nullopt};
        clear_caches();
      },
      py::arg("aten_on_cpu"), py::arg("forced_candidate") = -1, py::arg("lower_as") = py::none());
  module.def("end_idle_threads", end_idle_threads);
  module.def("pause_page_reuse", pause_page_reuse);
  module.def("cache_clear", clear_caches);
  module.def("cache_info", [] {
    const CacheInfo info = caches().calls.info();
    return std::tuple(info.hits, info.misses, info.maxsize, info.currsize);
  });
  module.def("machine", [] {
    const cpu::Machine machine = host_machine();
    return std::tuple(machine.isa->name, machine.caches.l1, machine.caches.l2, machine.caches.l3);
  });
  module.attr("CANDIDATES") = cpu::kCandidates;
}

}  // namespace fasteinsum
