// Python's side of planning, and the conversions that both it and the bindings need.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/planning.h"

namespace fasteinsum {

// python/fasteinsum/_C.pyi describes the arguments. The references are never dropped.
void set_planner(py::object consult, py::object error, py::tuple flag_scopes);

void divert(py::object observe);

void start_tuning(py::object choose);
// A function of (left, right, result) that runs the step by a recipe, or without one through ATen.
py::cpp_function bind_step(py::handle step, py::handle recipe, c10::Device device);

// Makes a Mistake Python's EinsumError.
[[noreturn]] void raise_as_einsum_error(const Mistake& mistake);

// Nothing if only Python can read it, as for a PathOptimizer.
std::optional<Order> order_from(PyObject* optimize);
// Nothing if it is no str, or has a lone surrogate.
std::optional<std::string_view> text_of(PyObject* string);

inline bool is_sequence(PyObject* object) { return PyTuple_CheckExact(object) || PyList_CheckExact(object); }
inline std::span<PyObject* const> items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), size_t(PySequence_Fast_GET_SIZE(sequence))};
}

}  // namespace fasteinsum
