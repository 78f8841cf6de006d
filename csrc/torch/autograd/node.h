// One differentiable stage. Its derivatives are stages too, so any order of them works.
#pragma once

#include <ATen/FuncTorchTLS.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "torch/compat/saving.h"
#include "torch/run.h"

namespace fasteinsum {

template <class Compute>
auto below_autograd(const Compute& compute) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return compute();
}

// Applies an autograd Function inside an operator. It would refuse both transforms and tangents, as it cannot
// know that they have been seen to.
template <class Apply>
at::Tensor record(const Apply& apply) {
  auto transforms = std::move(at::functorch::functorchTLSAccessor());
  const auto restore =
      c10::make_scope_exit([&] { at::functorch::functorchTLSAccessor() = std::move(transforms); });
  const c10::AutoFwGradMode without_tangents(false);
  return apply();
}

// In these two, no operand has a repeated label.

// With three or more operands, the request has the original's path. Without `saving`, they are saved as they
// are.
at::Tensor contract(const Expression& expression, at::TensorList operands, Request request,
                    std::span<const Saving> saving = {});

// Gives a result that was computed below autograd its history and its tangent.
at::Tensor differentiate(const Expression& expression, PathSpan path, at::TensorList operands,
                         const at::Tensor& result, int mapped);

// torch's own, past the dispatcher and along this path.
at::Tensor torchs_einsum(std::string_view equation, at::TensorList operands, PathSpan path);

}  // namespace fasteinsum
