#include "python/arguments.h"

#include <cmath>

#include "python/planner.h"

namespace fasteinsum {
namespace {

std::optional<Order> order_from(PyObject* optimize) {
  if (optimize == Py_False) return Order{Order::LeftToRight};
  if (optimize == Py_True || optimize == Py_None) return Order{};
  if (const auto name = text_of(optimize)) return Order{Order::Strategy, *name};
  return is_sequence(optimize) ? path_from(items_of(optimize)) : std::nullopt;
}

// Gives the first of I64, F64 and C128 that holds the number.
std::optional<Element> read_factor(PyObject* number, std::complex<double>& value, int64_t& whole) {
  if (PyLong_CheckExact(number)) {
    value = PyLong_AsDouble(number);
    whole = PyLong_AsUnsignedLongLongMask(number);
    if (!PyErr_Occurred() && std::abs(value.real()) <= 0x1p64) return Element::I64;
    PyErr_Clear();
    return std::nullopt;
  }
  if (!PyFloat_CheckExact(number) && !PyComplex_CheckExact(number)) return std::nullopt;
  const Py_complex parts = PyComplex_AsCComplex(number);
  value = {parts.real, parts.imag};
  if (parts.imag != 0) return Element::C128;
  if (!(std::abs(parts.real) < 0x1p53) || parts.real != std::trunc(parts.real)) return Element::F64;
  whole = parts.real;
  return Element::I64;
}

std::optional<Semiring> semiring_from(PyObject* name) {
  return name == Py_None ? Semiring::Plain : semiring_named(text_of(name).value_or(""));
}

template <class T>
bool assign(T& to, std::optional<T> value) {
  if (value) to = std::move(*value);
  return value.has_value();
}

// A path, and pairs of a label and the size of its slices.
bool read_sliced_path(PyObject* sliced, Keywords& keywords) {
  if (!PyTuple_Check(sliced) || std::string_view(Py_TYPE(sliced)->tp_name) != "SlicedPath") return false;
  const std::optional<Order> pairs = order_from(PyTuple_GET_ITEM(sliced, 1));
  for (size_t i = 0; pairs && i + 2 < pairs->steps.size(); i += 3)
    keywords.cuts.push_back({int(pairs->steps[i + 1]), pairs->steps[i + 2]});
  return pairs && assign(keywords.order, order_from(PyTuple_GET_ITEM(sliced, 0)));
}

std::optional<int64_t> limit_from(PyObject* amount) {
  if (amount == Py_None) return kNoLimit;
  const std::optional<int64_t> bytes =
      PyUnicode_CheckExact(amount) ? bytes_in(amount) : whole_number_of(amount);
  return bytes.value_or(-1) >= 0 ? bytes : std::nullopt;
}

bool read_axes(PyObject* given, InlineVector<int64_t, 8>& axes) {
  constexpr Py_ssize_t kMostAxes = 256;
  if (PyRange_Check(given) && PyObject_Length(given) <= kMostAxes)
    return read_axes(owned(PySequence_List(given)).ptr(), axes);
  for (PyObject* item : is_sequence(given) ? items_of(given) : Objects(&given, 1)) {
    const std::optional<int64_t> axis = whole_number_of(item);
    if (!axis) return false;
    axes.push_back(*axis);
  }
  return true;
}

}  // namespace

std::optional<Expression> tensordot_from(int left_rank, int right_rank, PyObject* axes) {
  InlineVector<int64_t, 8> left, right;
  if (const std::optional<int64_t> count = whole_number_of(axes)) {
    if (*count < 0 || *count > left_rank) return std::nullopt;
    for (int64_t axis = 0; axis < *count; ++axis) {
      left.push_back(axis - *count);
      right.push_back(axis);
    }
  } else if (!is_sequence(axes) || items_of(axes).size() != 2 || !read_axes(items_of(axes)[0], left) ||
             !read_axes(items_of(axes)[1], right)) {
    return std::nullopt;
  }
  return tensordot_expression(left_rank, right_rank, left, right);
}

std::optional<std::string_view> text_of(PyObject* string) {
  if (!PyUnicode_Check(string)) return std::nullopt;
  Py_ssize_t size = 0;
  if (const char* text = PyUnicode_AsUTF8AndSize(string, &size)) return std::string_view(text, size);
  PyErr_Clear();
  return std::nullopt;
}

std::optional<int64_t> whole_number_of(PyObject* number) {
  const auto is_numpys = [&] { return std::string_view(Py_TYPE(number)->tp_name).starts_with("numpy.int"); };
  if (!PyLong_CheckExact(number) && !is_numpys()) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow);
  return overflow ? std::nullopt : std::optional(value);
}

std::optional<Order> path_from(Objects steps) {
  Order order = {Order::Steps};
  order.steps.reserve(3 * steps.size());
  for (PyObject* step : steps) {
    if (!is_sequence(step)) return std::nullopt;
    order.steps.push_back(items_of(step).size());
    for (PyObject* position : items_of(step)) {
      if (!assign(order.steps.emplace_back(), whole_number_of(position))) return std::nullopt;
    }
  }
  return order;
}

Spelled::Spelled(Objects args) {
  constexpr Py_ssize_t kLongestEquation = 1'000'000;  // Python refuses a longer one at once
  if (args.size() < 2) return;
  if (!PyUnicode_Check(args[0]))
    read_sublists(args);
  else if (PyUnicode_GET_LENGTH(args[0]) <= kLongestEquation && assign(equation, text_of(args[0])))
    operands = args.subspan(1);
}

void Spelled::unpack_operand_list() {
  if (between_sublists_.empty() && operands.size() == 1 && is_sequence(operands[0]))
    operands = items_of(operands[0]);
}

void Spelled::read_sublists(Objects args) {
  for (size_t i = 0; i + 1 < args.size(); i += 2) {
    if (i > 0) letters_.push_back(',');
    if (!spell(args[i + 1])) return;
    between_sublists_.push_back(args[i]);
  }
  if (args.size() % 2 == 1) {
    letters_.append("->", 2);
    if (!spell(args.back())) return;
  }
  equation = {letters_.data(), letters_.size()};
  operands = between_sublists_;
}

// An iterator is not read, since the original could not read it again.
bool Spelled::spell(PyObject* sublist) {
  constexpr Py_ssize_t kMostLabels = 256;
  if (PyRange_Check(sublist) || std::string_view(Py_TYPE(sublist)->tp_name) == "numpy.ndarray") {
    const Py_ssize_t count = PyObject_Length(sublist);
    PyErr_Clear();
    return count >= 0 && count <= kMostLabels && spell(owned(PySequence_List(sublist)).ptr());
  }
  if (!is_sequence(sublist) || Py_SIZE(sublist) > kMostLabels) return false;
  for (PyObject* label : items_of(sublist)) {
    if (label == Py_Ellipsis) {
      letters_.append("...", 3);
      continue;
    }
    const int64_t number = whole_number_of(label).value_or(-1);
    if (number < 0 || number >= kLetters) return false;
    letters_.push_back(symbol_of(number));
  }
  return true;
}

bool Keywords::read(PyObject* keywords) {
  if (PyDict_GET_SIZE(keywords) == 0) return true;
  Scaling given;
  Element alpha_kind = Element::I64, beta_kind = Element::I64;
  const auto read_one = [&](std::string_view name, PyObject* value) {
    if (name == "optimize") return assign(order, order_from(value)) || read_sliced_path(value, *this);
    if (name == "alpha") return assign(alpha_kind, read_factor(value, given.alpha, given.whole_alpha));
    if (name == "beta") return assign(beta_kind, read_factor(value, given.beta, given.whole_beta));
    if (name == "semiring") return assign(semiring, semiring_from(value));
    if (name == "progress") return value == Py_False;
    if (name == "memory_limit") return assign(memory_limit, limit_from(value));
    if (name != "out" && name != "out_dtype") return false;
    (name == "out" ? out : dtype) = value == Py_None ? nullptr : value;
    return true;
  };
  PyObject *name, *value;
  for (Py_ssize_t position = 0; PyDict_Next(keywords, &position, &name, &value);) {
    if (!read_one(text_of(name).value_or(""), value)) return false;
  }
  factors = std::max(alpha_kind, beta_kind);
  if (given.alpha != 1.0 || given.beta != 0.0) scaling = given;
  return (out || given.beta == 0.0) && !(scaling && semiring != Semiring::Plain);
}

bool Keywords::can_scale(Element result) const {
  if (!scaling || is_complex(result)) return true;
  return result != Element::Bool && factors <= (is_integer(result) ? Element::I64 : Element::F64);
}

bool Call::has_its_shapes(std::span<const Operand> read) const {
  const auto fits = [](const Sizes& shape, const Operand& operand) {
    return ranges::equal(shape, operand.sizes);
  };
  return !shapes || ranges::equal(*shapes, read, fits);
}

void define_fast(py::module_& module, const char* name,
                 PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  // It lives as long as the module, which is never unloaded.
  auto* method = new PyMethodDef{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)),
                                 METH_FASTCALL, nullptr};
  module.attr(name) = owned(PyCFunction_NewEx(method, module.ptr(), module.attr("__name__").ptr()));
}

}  // namespace fasteinsum
