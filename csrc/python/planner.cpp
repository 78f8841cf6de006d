#include "python/planner.h"

#include <pybind11/stl.h>

#include <list>

#include "engine/planning.h"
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
  const auto state = as_in_python();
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

SparseOrder PythonBinding::order_steps(const SparseExpression& expression, const Sizes& label_sizes,
                                       double most_elements, Avoid avoid) const {
  const GilHold held;
  const auto state = as_in_python();
  std::vector<std::tuple<int, Labels, int>> patterns;
  for (const Pattern& pattern : expression.patterns)
    patterns.emplace_back(pattern.entry, pattern.labels, pattern.leading);
  const py::object order = ask("order_steps", expression.terms, expression.output, patterns, label_sizes,
                               most_elements, expression.is_gradient, int(avoid));
  std::vector<OrderedStep> steps;
  for (py::handle step : order.attr("steps")) {
    steps.push_back({step.attr("inputs").cast<std::vector<int>>(),
                     step.attr("patterns").cast<std::vector<int>>(), step.attr("output").cast<Labels>()});
  }
  return {std::move(steps), order.attr("exposed").cast<std::vector<int>>()};
}

std::optional<int64_t> bytes_in(PyObject* text) try {
  return whole_number_of(ask("parse_bytes", py::handle(text)).ptr());
} catch (const Mistake&) {
  return std::nullopt;
}

Expression PythonBinding::parse(std::string_view equation, std::span<const Operand> operands) const {
  const GilHold held;
  const auto state = as_in_python();
  const py::object parsed = ask("parse", equation, shapes_of(operands));
  return {parsed.attr("terms").cast<std::vector<Labels>>(), parsed.attr("rank").cast<int>(),
          int(py::len(parsed.attr("names")))};
}

Advice PythonBinding::advise(std::string_view equation, std::span<const Operand> operands, const Order& order,
                             bool native) const {
  const GilHold held;
  const auto state = as_in_python();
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
  const auto state = as_in_python();
  return ask("torchs_path", equation, shapes_of(operands)).cast<Path>();
}

Path PythonBinding::numpys_path(std::string_view equation, std::span<const Operand> operands) const {
  const GilHold held;
  const auto state = as_in_python();
  return ask("numpys_path", equation, shapes_of(operands)).cast<Path>();
}

void raise_as_einsum_error(const Mistake& mistake) {
  const GilHold held;
  PyErr_SetString(planner.attr("EinsumError").ptr(), mistake.what());
  throw_python_error();
}

namespace {

using py::literals::operator""_a;

Element element_from(py::handle dtype) {
  const std::string name = dtype.cast<std::string>();
  // Sums of unsigned integers have the bits of signed ones.
  const bool is_unsigned = name.starts_with("uint") && name != "uint8";
  if (const auto element = element_named(name.substr(is_unsigned))) return *element;
  throw py::type_error("fasteinsum has no kernels for " + name);
}

py::dict record_of(const PlanRow& row) {
  return py::dict(
      "terms"_a = row.terms, "kernel"_a = row.kernel, "batch_m_n_k"_a = py::tuple(py::cast(row.batch_m_n_k)),
      "flops"_a = py::int_(py::float_(std::round(row.flops))), "slices"_a = row.slices,
      "launches"_a = row.launches, "copied_bytes"_a = row.copied_bytes, "live_bytes"_a = row.live_bytes,
      "scratch_bytes"_a = row.scratch_bytes, "cycles"_a = row.sharing.cycles,
      "threads"_a = row.sharing.threads, "busiest"_a = row.sharing.busiest);
}

}  // namespace

py::dict describe(const Binding& binding, std::string_view equation, const py::sequence& records,
                  const py::dict& given, Request request) try {
  std::list<Sizes> numbers;  // that the operands point to
  std::vector<Operand> operands;
  std::vector<int> starts;
  for (py::handle record : records) {
    const Properties properties = {.type = element_from(record.attr("dtype")),
                                   .conjugated = record.attr("conjugated").cast<bool>(),
                                   .is_unsigned = record.attr("dtype").cast<std::string>().starts_with("u")};
    starts.push_back(record.attr("start").cast<int>());
    operands.push_back({properties, numbers.emplace_back(record.attr("shape").cast<Sizes>()),
                        numbers.emplace_back(record.attr("strides").cast<Sizes>())});
  }
  find_twins(operands, [&](int a, int b) { return starts[a] == starts[b] && starts[a] >= 0; });
  Keywords keywords;
  if (!keywords.read(given.ptr()))
    throw py::type_error("optimize must be False, a strategy's name or a path");
  if (keywords.dtype) request.type = element_from(keywords.dtype);
  request.semiring = keywords.semiring;
  request.memory_limit = keywords.memory_limit;
  request.cuts = keywords.cuts;
  request.is_described = true;

  std::vector<PlanRow> rows;
  const SharedPlan plan = describe_call(binding, equation, operands, keywords.order, request, rows);
  py::list steps;
  for (const PlanRow& row : rows) steps.append(record_of(row));
  py::dict extents;
  for (const Cut& cut : plan->cuts) extents[py::int_(cut.label)] = cut.extent;
  return py::dict("steps"_a = steps, "extents"_a = extents,
                  "peak_bytes"_a = plan->program ? plan->program->footprint().total() : 0,
                  "pairs"_a = plan->path, "strides"_a = plan->strides, "dtype"_a = name_of(plan->type),
                  "is_view"_a = plan->is_view());
} catch (const Mistake& mistake) {
  raise_as_einsum_error(mistake);
}

}  // namespace fasteinsum
