#include "arrays/calls.h"

#include "arrays/choice.h"
#include "arrays/operands.h"
#include "engine/run.h"

namespace fasteinsum::arrays {
namespace {

constexpr const char* kUnusualForm = "arguments that NumPy may read differently";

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

// Ctrl-C cannot end a step on BLAS's threads. A longer product outlasts their spinning anyway.
bool is_short(const Expression& expression, PyArrayObject* a, PyArrayObject* b) {
  constexpr double kMostProducts = 4e9;
  double products = PyArray_SIZE(a);
  for (int axis = 0; axis < PyArray_NDIM(b); ++axis) {
    if (expression.terms[kRight][axis] < expression.rank) products *= PyArray_DIM(b, axis);
  }
  return products <= kMostProducts;
}

}  // namespace

bool pairs_add_to_zero = false;

py::object numpy_einsum(Objects args, PyObject* out, PyObject* optimize, PyObject* given) try {
  constexpr size_t kMostOperands = NPY_MAXARGS - 2;
  const bool in_pairs = optimize != Py_False;
  const Spelled spelled(args);
  Keywords keywords = {.out = out == Py_None ? nullptr : out};
  Manner manner = {.prefers_rows = in_pairs && spelled.operands.size() > 1,
                   .spelling = in_pairs ? spellings::kNumpyInPairs : spellings::kNumpyEinsum};
  if (in_pairs) manner.spelling.adds_to_zero = pairs_add_to_zero;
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

py::object tensordot(PyObject* a, PyObject* b, PyObject* axes, Spelling spelling) {
  Arrays arrays;
  if (!arrays.take(std::array{a, b})) return pass_on("an operand that is no array");
  PyArrayObject *const left = arrays.all()[0], *const right = arrays.all()[1];
  const std::optional<Expression> expression = tensordot_from(PyArray_NDIM(left), PyArray_NDIM(right), axes);
  if (!expression) return pass_on(kUnusualForm);
  if (!sums_equal_sizes(*expression, left, right)) return py::none();
  if (scales_by_one_number(left, right) && spelling.adds_to_zero) return pass_on("an operand of one element");
  if (!spelling.stands_in) spelling.wakes_blas = is_short(*expression, left, right);
  const Objects operands(reinterpret_cast<PyObject* const*>(arrays.all().data()), 2);
  Decision decision;
  decision.allow(cycles_of_leading_blas(*expression, left, right));
  const Manner manner = {.spelling = spelling, .decision = &decision};
  const Outcome outcome = stand_in({spell(*expression), operands, {}}, manner);
  return outcome.result ? outcome.result : py::none();
}

py::object library_einsum(Objects args, PyObject* given, int threads, Spelling spelling) {
  const Spelled spelled(args);
  Keywords keywords;
  if (!spelled.is_read() || !is_spelled_for_numpy(spelled.equation) || !keywords.read(given))
    return pass_on(kUnusualForm);
  const Manner manner = {.most_threads = threads, .spelling = spelling};
  return deliver(stand_in({spelled.equation, spelled.operands, keywords}, manner), keywords);
}

namespace {

Entry tensor_entry = nullptr;

// A subclass such as astropy's Quantity has an einsum of its own.
bool is_plain_array(PyObject* object) {
  if (PyArray_CheckExact(object) || PyArray_IsScalar(object, Generic)) return true;
  if (!PyArray_Check(object)) return false;
  static PyObject* const kName = PyUnicode_InternFromString("__array_function__");
  const auto hook_of = [](PyTypeObject* type) {
    return owned(PyObject_GetAttr(reinterpret_cast<PyObject*>(type), kName));
  };
  return hook_of(Py_TYPE(object)).is(hook_of(&PyArray_Type));
}

bool may_stand_beside_array(PyObject* object) {
  return is_plain_array(object) || is_sequence(object) || PyFloat_CheckExact(object) ||
         PyLong_CheckExact(object) || PyComplex_CheckExact(object);
}

bool are_arrays(Objects operands) {
  return ranges::all_of(operands, may_stand_beside_array) && ranges::any_of(operands, is_plain_array);
}

py::object try_call(const Call& call) try {
  if (call.operands.empty()) return py::none();
  if (tensor_entry && !PyArray_CheckExact(call.operands[0])) {
    py::object result = owned(tensor_entry(call));
    if (!result.is_none()) return result;
  }
  return are_arrays(call.operands) ? deliver(einsum(call), call.keywords) : py::none();
} catch (const Mistake&) {
  return py::none();
}

}  // namespace

void set_tensor_entry(Entry entry) { tensor_entry = entry; }

py::object try_einsum(Objects args, PyObject* given) {
  Spelled spelled(args);
  Keywords keywords;
  if (!spelled.is_read() || !keywords.read(given)) return py::none();
  spelled.unpack_operand_list();
  return try_call({spelled.equation, spelled.operands, keywords});
}

Prepared::Prepared(std::string equation, std::vector<Sizes> shapes, py::dict keywords)
    : equation_(std::move(equation)), shapes_(std::move(shapes)), given_(std::move(keywords)) {
  if (!keywords_.read(given_.ptr())) throw py::value_error("only Python can read these keywords");
}

py::object Prepared::try_call(Objects operands, PyObject* given) const {
  if (is_profiled()) return py::none();
  if (!given) return arrays::try_call({equation_, operands, keywords_, &shapes_});
  Py_ssize_t known = 0;
  for (const char* name : {"out", "alpha", "beta"}) known += PyDict_GetItemString(given, name) != nullptr;
  Keywords keywords = keywords_;
  if (known != PyDict_GET_SIZE(given) || !keywords.read(given)) return py::none();
  return arrays::try_call({equation_, operands, keywords, &shapes_});
}

}  // namespace fasteinsum::arrays
