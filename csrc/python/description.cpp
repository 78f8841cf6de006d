#include "python/description.h"

#include <pybind11/stl.h>

#include <list>

#include "engine/planning.h"
#include "python/arguments.h"

namespace fasteinsum {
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
