#include "python/interpreter.h"

#include <pybind11/stl.h>

#include <chrono>

#include "device/devices.h"
#include "device/tensors.h"

namespace fasteinsum {
namespace {

py::object optimize_from(const Order& order) {
  if (order.kind == Order::LeftToRight) return py::bool_(false);
  if (order.kind == Order::Strategy) return py::str(order.strategy);
  py::list steps;
  for (auto word = order.steps.begin(); word != order.steps.end(); word += 1 + *word)
    steps.append(py::tuple(py::cast(Sizes(word + 1, word + 1 + *word))));
  return py::tuple(steps);
}

// A step as Python has it: its dimensions, dtype, whether it is unary, and which operands are conjugated.
using StepTuple =
    std::tuple<std::vector<std::pair<int64_t, Offsets>>, at::ScalarType, bool, std::array<bool, 2>>;

StepTuple tuple_from(const Step& step) {
  StepTuple tuple = {{}, scalar_type_of(step.element[kResult]), step.unary, step.conjugated};
  for (const Dim& dim : step.dims) std::get<0>(tuple).emplace_back(dim.size, dim.stride);
  return tuple;
}

Step step_from(const StepTuple& tuple) {
  const auto& [dims, dtype, unary, conjugated] = tuple;
  Step step;
  step.element.fill(element_of(dtype).value()), step.unary = unary, step.conjugated = conjugated;
  for (const auto& [size, strides] : dims) step.dims.push_back({size, strides});
  return step;
}

std::optional<triton::Recipe> recipe_from(py::handle given) {
  if (given.is_none()) return std::nullopt;
  using CallTuple = std::tuple<uintptr_t, unsigned, unsigned, unsigned, unsigned, Sizes, int>;
  auto [name, driver, calls, bytes] =
      given.cast<std::tuple<std::string, std::array<uintptr_t, 6>, std::vector<CallTuple>, int64_t>>();
  triton::Recipe recipe = {name, std::bit_cast<triton::Driver>(driver), {}, bytes};
  for (const CallTuple& call : calls)
    recipe.calls.push_back(std::apply([](auto... fields) { return triton::KernelCall{fields...}; }, call));
  return recipe;
}

struct Python final : Interpreter {
  Advice consult(std::string_view equation, std::span<const Operand> operands, const Order& order,
                 bool native) override {
    const py::gil_scoped_acquire held;
    py::tuple shapes(operands.size()), dtypes(operands.size());
    for (size_t i = 0; i < operands.size(); ++i) {
      shapes[i] = py::tuple(py::cast(Sizes(operands[i].sizes.begin(), operands[i].sizes.end())));
      dtypes[i] = scalar_type_of(operands[i].type);
    }
    try {
      auto [terms, rank, labels, paths, contiguous, dtype] =
          advise(equation, shapes, dtypes, optimize_from(order), native)
              .cast<std::tuple<std::vector<Labels>, int, int, std::vector<Path>, bool, at::ScalarType>>();
      return {{std::move(terms), rank, labels}, std::move(paths), contiguous, *element_of(dtype)};
    } catch (const py::error_already_set& raised) {
      if (raised.matches(error)) throw Mistake(py::str(raised.value()).cast<std::string>());
      throw;
    }
  }

  std::optional<triton::Recipe> choose_recipe(const Step& step, c10::Device device, bool may_tune) override {
    const py::gil_scoped_acquire held;
    return recipe_from(choose(tuple_from(step), device, allows_tf32(), may_tune));
  }

  at::Tensor observe(std::string_view equation, at::TensorList operands, c10::function_ref<at::Tensor()> call,
                     Original original) override {
    const py::gil_scoped_acquire held;
    // What the call throws goes round Python, which would change its type.
    std::exception_ptr thrown;
    at::Tensor result;
    record(equation, operands.vec(), py::cpp_function([&] {
             const py::gil_scoped_release released;
             try {
               result = call();
             } catch (...) {
               thrown = std::current_exception();
             }
             return result;
           }),
           py::cpp_function([original](const std::vector<at::Tensor>& others) { return original(others); },
                            py::call_guard<py::gil_scoped_release>()));
    if (thrown) std::rethrow_exception(thrown);
    return result;
  }

  bool add_settings(Key& key) override {
    const PyGILState_STATE state = PyGILState_Ensure();
    static PyObject* const kNames[] = {PyUnicode_InternFromString("enabled"),
                                       PyUnicode_InternFromString("strategy")};
    bool is_ours = true;
    for (PyObject* scope : items_of(flag_scopes.ptr())) {
      for (PyObject* name : kNames) {
        PyObject* const value = PyDict_GetItem(scope, name);
        const int truth = value ? PyObject_IsTrue(value) : 2;
        const std::string_view text = value ? text_of(value).value_or("") : "";
        key.add(truth), key.add_text(text);
        is_ours &= truth && (text.empty() || text == "auto");
      }
    }
    PyGILState_Release(state);
    return is_ours;
  }

  void poll() override {
    // Taking the GIL can mean a wait of 5 ms.
    constexpr std::chrono::milliseconds kInterval(100);
    thread_local std::chrono::steady_clock::time_point next;
    const auto now = std::chrono::steady_clock::now();
    if (now < next) return;
    next = now + kInterval;
    const py::gil_scoped_acquire held;
    if (PyErr_CheckSignals() == 0) return;
    python_error interrupt;
    interrupt.persist();
    throw interrupt;
  }

  py::handle advise, record, choose, error, flag_scopes;
} python;

}  // namespace

void set_planner(py::object consult, py::object error, py::tuple flag_scopes) {
  python.advise = consult.release(), python.error = error.release(),
  python.flag_scopes = flag_scopes.release();
  interpreter = &python;
}

void divert(py::object observe) {
  python.is_observing = !observe.is_none();
  if (python.is_observing && !python.record) python.record = observe.release();
}

void start_tuning(py::object choose) {
  python.choose = choose.release();
  ++tuning_epoch;
}

py::cpp_function bind_step(py::handle given, py::handle recipe, c10::Device device) {
  const Step step = step_from(given.cast<StepTuple>());
  const std::shared_ptr<const Task> task = triton::Gpu(lowering_for(device.type()), [&](const Step&) {
                                             return recipe_from(recipe);
                                           }).compile(step);
  return py::cpp_function([task](const at::Tensor& left, const at::Tensor& right, const at::Tensor& result) {
    const Buffer operands[] = {{nullptr, &left}, {nullptr, &right}};
    task->run(operands, {nullptr, &result}, {});
  });
}

void raise_as_einsum_error(const Mistake& mistake) {
  PyErr_SetString(python.error.ptr(), mistake.what());
  throw python_error();
}

std::optional<std::string_view> text_of(PyObject* string) {
  if (!PyUnicode_Check(string)) return std::nullopt;
  Py_ssize_t size = 0;
  if (const char* text = PyUnicode_AsUTF8AndSize(string, &size)) return std::string_view(text, size);
  PyErr_Clear();
  return std::nullopt;
}

std::optional<Order> order_from(PyObject* optimize) {
  if (optimize == Py_False) return Order{Order::LeftToRight};
  if (const auto name = text_of(optimize)) return Order{Order::Strategy, *name};
  if (!is_sequence(optimize)) return std::nullopt;
  Order order = {Order::Steps};
  order.steps.reserve(3 * items_of(optimize).size());
  for (PyObject* step : items_of(optimize)) {
    if (!is_sequence(step)) return std::nullopt;
    order.steps.push_back(items_of(step).size());
    for (PyObject* position : items_of(step)) {
      int overflow = 0;  // gives -1, which is no position either
      if (!PyLong_CheckExact(position)) return std::nullopt;
      order.steps.push_back(PyLong_AsLongLongAndOverflow(position, &overflow));
    }
  }
  return order;
}

}  // namespace fasteinsum
