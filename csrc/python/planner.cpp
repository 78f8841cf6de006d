#include "python/planner.h"

#include <pybind11/stl.h>

#include <chrono>

#include "python/arguments.h"

namespace fasteinsum {
namespace {

py::handle planner, flag_scopes;

py::tuple shapes_of(std::span<const Operand> operands) {
  py::tuple shapes(operands.size());
  for (size_t i = 0; i < operands.size(); ++i)
    shapes[i] = py::tuple(py::cast(Sizes(operands[i].sizes.begin(), operands[i].sizes.end())));
  return shapes;
}

template <class... Arguments>
py::object ask(const char* question, const Arguments&... arguments) {
  const py::object error = planner.attr("EinsumError");
  PyObject* answer = try_calling(planner.attr(question), arguments...);
  if (!answer && PyErr_ExceptionMatches(error.ptr()))
    throw Mistake(py::str(py::error_already_set().value()).cast<std::string>());
  return owned(answer);
}

py::object optimize_from(const Order& order) {
  if (order.kind == Order::LeftToRight) return py::bool_(false);
  if (order.kind == Order::Strategy) return py::str(order.strategy);
  py::list steps;
  for (auto word = order.steps.begin(); word != order.steps.end(); word += 1 + *word)
    steps.append(py::tuple(py::cast(Sizes(word + 1, word + 1 + *word))));
  return py::tuple(steps);
}

using Extents = std::map<int, int64_t>;

Slicing slicing_from(Path path, const Extents& extents) {
  Slicing slicing = {std::move(path), {}};
  for (const auto& [label, extent] : extents) slicing.cuts.push_back({label, extent});
  return slicing;
}

}  // namespace

Slicing PythonBinding::find_slices(const MemoryProblem& problem) const {
  using py::literals::operator""_a;
  const GilHold held;
  const Request& request = problem.request;
  const py::cpp_function measure([&](Path path, const Extents& extents) -> py::object {
    try {
      const auto [flops, memory] = problem.measure(slicing_from(std::move(path), extents));
      return py::make_tuple(flops, memory.intermediates, memory.scratch);
    } catch (const Mistake&) {
      return py::none();
    }
  });
  Extents start;
  for (const Cut& cut : problem.first.cuts) start[cut.label] = cut.extent;
  const char* original = !request.spelling.stands_in                   ? nullptr
                         : problem.original.is_known                   ? "path"
                         : request.spelling.steps == Spelling::InPairs ? "numpy in pairs"
                                                                       : "term by term";
  const py::dict fields(
      "equation"_a = problem.equation.empty() ? spell(problem.expression) : problem.equation,
      "shapes"_a = shapes_of(problem.operands), "terms"_a = problem.expression.terms,
      "rank"_a = problem.expression.rank,
      "item_bytes"_a = bytes_of(request.type.value_or(common_type(problem.operands))),
      "pairs"_a = problem.first.path, "extents"_a = start,
      "limit"_a = request.memory_limit == kNoLimit ? std::nullopt : std::optional(request.memory_limit),
      "may_reorder"_a = problem.may_reorder,
      "slices_unasked"_a = !request.in_stages && runs_natively(request.hardware), "original"_a = original,
      "original_pairs"_a = problem.original.path, "measure"_a = measure);
  // A limit that cannot be met is no Mistake, which would send the call to the original.
  const auto [path, extents] =
      owned(try_calling(planner.attr("find_slices"), fields)).cast<std::pair<Path, Extents>>();
  return slicing_from(path, extents);
}

std::optional<int64_t> bytes_in(PyObject* text) try {
  return whole_number_of(ask("parse_bytes", py::handle(text)).ptr());
} catch (const Mistake&) {
  return std::nullopt;
}

Expression PythonBinding::parse(std::string_view equation, std::span<const Operand> operands) const {
  const GilHold held;
  const py::object parsed = ask("parse", equation, shapes_of(operands));
  return {parsed.attr("terms").cast<std::vector<Labels>>(), parsed.attr("rank").cast<int>(),
          int(py::len(parsed.attr("names")))};
}

Advice PythonBinding::advise(std::string_view equation, std::span<const Operand> operands, const Order& order,
                             bool native) const {
  const GilHold held;
  py::list dtypes;
  for (const Operand& operand : operands) dtypes.append(name_of(operand.type));
  const py::object advice =
      ask("advise", equation, shapes_of(operands), dtypes, optimize_from(order), native);
  return {advice.attr("paths").cast<std::vector<Path>>(),
          element_named(advice.attr("dtype").cast<std::string>()).value()};
}

bool PythonBinding::add_search_settings(Key& key) const {
  const GilHold held;
  static PyObject* const kNames[] = {PyUnicode_InternFromString("enabled"),
                                     PyUnicode_InternFromString("strategy")};
  bool is_ours = true;
  for (PyObject* scope : items_of(flag_scopes.ptr())) {
    for (PyObject* name : kNames) {
      PyObject* const value = PyDict_GetItem(scope, name);
      const bool is_on = !value || PyObject_IsTrue(value);
      const std::string_view text = value ? text_of(value).value_or("") : "";
      key.add(value != nullptr, is_on, text);
      is_ours &= is_on && (text.empty() || text == "auto");
    }
  }
  return is_ours;
}

void set_planner(py::object module) {
  planner = module.release();
  flag_scopes = py::object(planner.attr("flag_scopes")).release();
}

Path PythonBinding::torchs_path(std::string_view equation, std::span<const Operand> operands) const {
  const GilHold held;
  return ask("torchs_path", equation, shapes_of(operands)).cast<Path>();
}

void raise_as_einsum_error(const Mistake& mistake) {
  PyErr_SetString(planner.attr("EinsumError").ptr(), mistake.what());
  throw_python_error();
}

void poll_signals() {
  // Taking the GIL can mean a wait of 5 ms.
  constexpr std::chrono::milliseconds kInterval(100);
  thread_local std::chrono::steady_clock::time_point next;
  const auto now = std::chrono::steady_clock::now();
  if (now < next) return;
  next = now + kInterval;
  const GilHold held;
  if (PyErr_CheckSignals() != 0) throw_python_error();
}

}  // namespace fasteinsum
