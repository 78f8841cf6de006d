// The one door to Python, which parses equations and proposes paths. python/fasteinsum/_order/planner.py is
// behind it.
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
  bool add_search_settings(Key& key) const override;

 protected:
  ~PythonBinding() = default;
};

// Takes the module behind the door. The reference is never dropped.
void set_planner(py::object module);

py::object optimize_from(const Order& order);

// Makes a Mistake Python's EinsumError.
[[noreturn]] void raise_as_einsum_error(const Mistake& mistake);

// Throws if Ctrl-C was pressed. The caller need not hold the GIL.
void poll_signals();

}  // namespace fasteinsum
