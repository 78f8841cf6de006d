// The entry: operands in, a cached plan, and the result out.
#pragma once

#include "torch/run.h"

namespace fasteinsum {

// Below this, releasing the GIL costs more than it frees.
constexpr double kCyclesOfLongWork = 5e4;

struct Options {
  Order order = {};
  std::optional<Element> type = std::nullopt;
  const at::Tensor* out = nullptr;  // is returned if the result could be written there directly
  bool out_or_nothing = false;      // if it cannot, nothing runs, and no tensor is returned
  // Its beta applies only if `out` is returned. It must fit the result's type, which must not be bool.
  const Scaling* scaling = nullptr;
  Semiring semiring =
      Semiring::Plain;  // any other is for our kernels, without gradients, on operands that are not empty
  bool contiguous = false;
  int mapped = 0;          // as in Request
  bool in_stages = false;  // even where the operator could take the whole call
};

// The operands must have no obstacle, and autocast may replace them. Planning is done by the time that
// `before_long_work` is called.
at::Tensor einsum(
    std::string_view equation, Tensors& operands, const Options& options = {},
    c10::function_ref<void()> before_long_work = [] {});

// The same for a call that Python has not seen, and that an open profile therefore has to be shown, with a
// function of the operands that runs torch's own operator.
template <class Original>
at::Tensor observed_einsum(std::string_view equation, at::TensorList operands, const Options& options,
                           const Original& original) {
  Tensors tensors(operands.begin(), operands.end());
  const auto call = [&] { return einsum(equation, tensors, options); };
  return interpreter->is_observing ? interpreter->observe(equation, operands, call, original) : call();
}

}  // namespace fasteinsum
