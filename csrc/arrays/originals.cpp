#include "arrays/originals.h"

#include "arrays/operands.h"
#include "engine/notes.h"

namespace fasteinsum::arrays {
namespace {

constexpr const char* kUnusualForm = "arguments that the original may read differently";

py::object pass_on(const char* reason) {
  note_fallback(reason);
  return py::none();
}

bool is_spelled_for_numpy(std::string_view equation) {
  // It does not sum the axes of an ellipsis that the output leaves out.
  const size_t arrow = equation.find('>');
  const bool drops_ellipsis =
      equation.find('.') < arrow && arrow != equation.npos && equation.find('.', arrow) == equation.npos;
  return is_plainly_spelled(equation) && !drops_ellipsis;
}

// Its result is null if the call has been passed on.
Outcome stand_in(const Call& call, const Manner& manner) try {
  Outcome outcome = einsum(call, manner);
  if (outcome.obstacle) note_fallback(outcome.obstacle);
  return outcome;
} catch (const Mistake&) {
  return {};
}

bool read_optimize(PyObject* optimize, Order& order) {
  if (PyBool_Check(optimize)) return true;
  if (const auto name = text_of(optimize)) return name == "greedy" || name == "optimal";
  if (!is_sequence(optimize) || items_of(optimize).size() < 2 ||
      text_of(items_of(optimize)[0]) != "einsum_path")
    return false;
  const std::optional<Order> path = path_from(items_of(optimize).subspan(1));
  if (path) order = *path;
  return path.has_value();
}

bool read_keyword(std::string_view name, PyObject* value, Keywords& keywords, Manner& manner) {
  if (name == "dtype") {
    keywords.dtype = value == Py_None ? nullptr : value;
    return true;
  }
  const std::string_view text = text_of(value).value_or("");
  if (name == "order") {
    manner.order = text.size() == 1 ? std::toupper(text[0]) : '?';
    return std::string_view("CFAK").find(manner.order) != text.npos;
  }
  manner.casting = text == "no" ? NPY_NO_CASTING : text == "equiv" ? NPY_EQUIV_CASTING : NPY_SAFE_CASTING;
  return name == "casting" &&
         (manner.casting != NPY_SAFE_CASTING || text == "safe" || text == "same_kind" || text == "unsafe");
}

// With `optimize`, NumPy calls the methods of a subclass, and may return one.
bool stays_plain(PyObject* operand) {
  if (!PyArray_Check(operand) || PyArray_CheckExact(operand)) return true;
  static PyObject* const kMemmap = py::object(py::module_::import("numpy").attr("memmap")).release().ptr();
  return Py_IS_TYPE(operand, reinterpret_cast<PyTypeObject*>(kMemmap));
}

// Unlike an einsum, a product broadcasts no axis that it sums.
bool sums_equal_sizes(const Expression& expression, PyArrayObject* a, PyArrayObject* b) {
  const Labels& right = expression.terms[kRight];
  for (int axis = 0; axis < PyArray_NDIM(a); ++axis) {
    const auto shared = ranges::find(right, expression.terms[kLeft][axis]);
    if (shared != right.end() && PyArray_DIM(a, axis) != PyArray_DIM(b, shared - right.begin())) return false;
  }
  return true;
}

}  // namespace

py::object numpy_einsum(Objects args, PyObject* out, PyObject* optimize, PyObject* given) try {
  constexpr size_t kMostOperands = NPY_MAXARGS - 2;
  const bool in_pairs = optimize != Py_False;
  const Spelled spelled(args);
  Keywords keywords = {.out = out == Py_None ? nullptr : out};
  Manner manner = {.prefers_rows = in_pairs && spelled.operands.size() > 1,
                   .spelling = in_pairs ? spellings::kNumpyInPairs : spellings::kNumpyEinsum};
  if (!spelled.is_read() || !is_spelled_for_numpy(spelled.equation) ||
      !read_optimize(optimize, keywords.order) || (!in_pairs && spelled.operands.size() > kMostOperands))
    return pass_on(kUnusualForm);
  PyObject *name, *value;
  for (Py_ssize_t position = 0; PyDict_Next(given, &position, &name, &value);) {
    if (!read_keyword(text_of(name).value_or(""), value, keywords, manner)) return pass_on(kUnusualForm);
  }
  if (in_pairs && !ranges::all_of(spelled.operands, stays_plain))
    return pass_on("an array subclass, with optimize");
  const Call call = {spelled.equation, spelled.operands, keywords};
  // Of one operand without a sum, NumPy gives a view whatever the dtype. With `optimize` and an order, some
  // of its releases give a copy.
  const bool asks_for_more = keywords.dtype || (in_pairs && manner.order != 'K');
  if (asks_for_more && !keywords.out && call.operands.size() == 1 && try_view(call))
    return pass_on("a view, with a dtype or an order");
  return deliver(stand_in(call, manner), keywords);
} catch (const Mistake&) {
  return py::none();
}

py::object numpy_tensordot(PyObject* a, PyObject* b, PyObject* axes) {
  Arrays arrays;
  if (!arrays.take(std::array{a, b})) return pass_on("an operand that is no array");
  PyArrayObject *const left = arrays.all()[0], *const right = arrays.all()[1];
  const std::optional<Expression> expression = tensordot_from(PyArray_NDIM(left), PyArray_NDIM(right), axes);
  if (!expression) return pass_on(kUnusualForm);
  if (!sums_equal_sizes(*expression, left, right)) return py::none();
  const Objects operands(reinterpret_cast<PyObject* const*>(arrays.all().data()), 2);
  const Outcome outcome =
      stand_in({spell(*expression), operands, {}}, {.spelling = spellings::kNumpyProduct});
  return outcome.result ? outcome.result : py::none();
}

py::object library_einsum(Objects args, PyObject* given, int threads) {
  const Spelled spelled(args);
  Keywords keywords;
  if (!spelled.is_read() || !is_spelled_for_numpy(spelled.equation) || !keywords.read(given))
    return pass_on(kUnusualForm);
  const Manner manner = {.most_threads = threads, .spelling = spellings::kNumpyProduct};
  return deliver(stand_in({spelled.equation, spelled.operands, keywords}, manner), keywords);
}

}  // namespace fasteinsum::arrays
