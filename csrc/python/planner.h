// The door to Python, which parses equations and searches for paths and slices.
// python/fasteinsum/_order/planner.py is behind it.
#pragma once

#include "engine/binding.h"
#include "python/gil.h"

namespace fasteinsum {

// The half of a binding that is the same for tensors and arrays.
class PythonBinding : public Binding {
 public:
  Expression parse(std::string_view equation, std::span<const Operand> operands) const override;
  Advice advise(std::string_view equation, std::span<const Operand> operands, const Order& order,
                bool native) const override;
  Path torchs_path(std::string_view equation, std::span<const Operand> operands) const override;
  Path numpys_path(std::string_view equation, std::span<const Operand> operands) const override;
  Slicing find_slices(const MemoryProblem& problem) const override;
  SparseOrder order_steps(const SparseExpression& expression, const Sizes& label_sizes, double most_elements,
                          Avoid avoid) const override;
  bool add_search_settings(Key& key) const override;

 protected:
  // A signal handler may run wherever Python does. While this lives, it finds the library as Python left it.
  virtual std::shared_ptr<void> as_in_python() const { return nullptr; }

  ~PythonBinding() = default;
};

// Takes the module behind the door. The reference is never dropped.
void set_planner(py::object module);

// Of text such as "256MiB". Nothing if it is no amount.
std::optional<int64_t> bytes_in(PyObject* text);

// Makes a Mistake Python's EinsumError, with or without the GIL.
[[noreturn]] void raise_as_einsum_error(const Mistake& mistake);

template <class Body>
auto with_einsum_errors(const Body& body) try {
  return body();
} catch (const Mistake& mistake) {
  raise_as_einsum_error(mistake);
}

// Plans a call without operands, for python/fasteinsum/_core/description.py, which names every field.
// The `request` says where the call would run, and the `keywords`, as for fasteinsum.einsum, the rest.
py::dict describe(const Binding& binding, std::string_view equation, const py::sequence& operands,
                  const py::dict& keywords, Request request);

}  // namespace fasteinsum
