// The Python face of the engine. python/fasteinsum/_C.pyi documents each function.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/record_function.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "runtime/execute.h"
#include "runtime/host.h"
#include "runtime/pages.h"
#include "runtime/tensors.h"

namespace fasteinsum {
namespace {

// Python's half of planning. The references are never dropped.
struct Planner {
  py::handle parse, propose_paths, reject;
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

std::shared_ptr<const Plan> make_plan(py::handle equation, const Operands& operands, py::handle optimize,
                                      Request request, std::vector<PlanRow>* rows = nullptr) {
  Key key;
  key.add_text(text_of(equation.ptr()));
  for (const Operand& operand : operands) key.add(operand.sizes.size());
  auto expression = caches().expressions.get(key, [&] {
    auto [terms, rank, labels] =
        planner.parse(equation, shapes_of(operands)).cast<std::tuple<std::vector<Labels>, int, int>>();
    return std::make_shared<Expression>(Expression{std::move(terms), rank, labels});
  });
  Sizes sizes;
  if (!bind_sizes(*expression, operands, sizes)) {
    planner.reject(equation, shapes_of(operands));
    TORCH_CHECK(false, "einsum: the operands' sizes do not match");
  }
  if (operands.size() <= 2 && optimize.ptr() == Py_False) {
    return std::make_shared<Plan>(std::move(expression), operands, sizes, Path(operands.size() - 1, {0, 1}),
                                  request, rows);
  }
  const auto [paths, contiguous] =
      planner.propose_paths(equation, shapes_of(operands), optimize, runs_natively(request.device))
          .cast<std::pair<std::vector<Path>, bool>>();
  if (contiguous) request.layout = Request::Layout::Exact;
  std::shared_ptr<const Plan> best;
  for (const Path& path : paths) {
    std::vector<PlanRow> own_rows;
    auto plan =
        std::make_shared<Plan>(expression, operands, sizes, path, request, rows ? &own_rows : nullptr);
    if (best && plan->cycles() >= best->cycles()) continue;
    best = std::move(plan);
    if (rows) *rows = std::move(own_rows);
  }
  return best;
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
}

void check_signals() {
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
  module.def("set_planner",
             [](py::object parse, py::object propose_paths, py::object reject, py::tuple flag_scopes) {
               planner = {parse.release(), propose_paths.release(), reject.release(), flag_scopes.release()};
             });
  module.def(
      "set_switches",
      [](bool aten_on_cpu, int forced_candidate, const std::optional<std::string>& lower_as) {
        switches() = {aten_on_cpu, forced_candidate,
                      lower_as ? std::optional(c10::Device(*lower_as).type()) : std::nullopt};
        clear_caches();
      },
      py::arg("aten_on_cpu"), py::arg("forced_candidate") = -1, py::arg("lower_as") = py::none());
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
