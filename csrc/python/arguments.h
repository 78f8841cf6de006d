// Reads a call from Python's objects. Whatever is unusual gives nothing here, and is left to Python.
#pragma once

#include "engine/request.h"
#include "python/gil.h"

namespace fasteinsum {

using Objects = std::span<PyObject* const>;

inline bool is_sequence(PyObject* object) { return PyTuple_CheckExact(object) || PyList_CheckExact(object); }
inline Objects items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), size_t(PySequence_Fast_GET_SIZE(sequence))};
}

// Nothing if it is no str, or has a lone surrogate.
std::optional<std::string_view> text_of(PyObject* string);
// Of an int or one of NumPy's integers, but not of a bool.
std::optional<int64_t> whole_number_of(PyObject* number);
// Of a list or a tuple of steps, in opt_einsum's format.
std::optional<Order> path_from(Objects steps);

// The equation of a tensordot, from `axes` as NumPy takes them. Nothing if it might refuse them.
std::optional<Expression> tensordot_from(int left_rank, int right_rank, PyObject* axes);

// The equation and the operands, from a string or from sublists of labels below 52.
class Spelled {
 public:
  explicit Spelled(Objects args);

  bool is_read() const { return !operands.empty(); }
  // As torch.einsum takes them, in one list.
  void unpack_operand_list();

  std::string_view equation;
  Objects operands;

 private:
  void read_sublists(Objects args);
  bool spell(PyObject* sublist);

  InlineVector<char, 96> letters_;
  InlineVector<PyObject*, 8> between_sublists_;
};

// The keywords of fasteinsum.einsum. The references are borrowed, and null stands for None.
struct Keywords {
  Order order = {};
  PyObject* out = nullptr;
  PyObject* dtype = nullptr;
  std::optional<Scaling> scaling = std::nullopt;
  Element factors = Element::I64;  // or F64 or C128: the first that holds alpha and beta
  Semiring semiring = Semiring::Plain;
  int64_t memory_limit = kNoLimit;
  std::vector<Cut> cuts = {};  // of a SlicedPath

  // From a dict. False if only Python can read them, or they do not go together.
  bool read(PyObject* keywords);
  bool adds_to_out() const { return scaling && scaling->beta != 0.0; }
  // Whether a result of this type keeps it when it is scaled.
  bool can_scale(Element result) const;
};

struct Call {
  std::string_view equation;
  Objects operands;
  const Keywords& keywords;
  const std::vector<Sizes>* shapes = nullptr;  // that a Plan was made for
  bool is_checked = false;                     // Python has seen to the operands and the keywords

  bool has_its_shapes(std::span<const Operand> read) const;
};

// A binding's fast way in. It gives a new reference, which is None for a call that Python has to look at, or
// null with an error set.
using Entry = PyObject* (*)(const Call&);

// For the functions that are written against the C API: pybind11's dispatch would double the time of a tiny
// call.
void define_fast(py::module_& module, const char* name,
                 PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t));

}  // namespace fasteinsum
