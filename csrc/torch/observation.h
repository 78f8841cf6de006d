// Shows an open profile the calls that come through torch's dispatcher, which Python has not seen.
#pragma once

#include "engine/notes.h"
#include "torch/entry.h"

namespace fasteinsum {

// What torch would have run, as a function of the operands.
using Original = std::function<at::Tensor(at::TensorList)>;

// Takes _torch.observation.observe. The reference is never dropped.
void set_observer(py::object observe);

at::Tensor observe(std::string_view equation, at::TensorList operands, c10::function_ref<at::Tensor()> call,
                   Original original);

template <class Function>
at::Tensor observed_einsum(std::string_view equation, at::TensorList operands, const Options& options,
                           const Function& original) {
  Tensors tensors(operands.begin(), operands.end());
  const auto call = [&] { return einsum(equation, tensors, options); };
  return is_profiled() ? observe(equation, operands, call, original) : call();
}

}  // namespace fasteinsum
