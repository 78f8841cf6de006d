#include "torch/operator.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/einsum_native.h>
#include <torch/library.h>

#include "torch/autograd.h"
#include "torch/observation.h"

namespace fasteinsum {
namespace {

at::Tensor compute(std::string_view equation, at::TensorList operands, int64_t mapped) {
  TORCH_CHECK(!operands.empty(), "einsum needs an operand");
  const char* found = obstacle(operands);
  TORCH_CHECK(!found, "fasteinsum::einsum cannot run with ", found);
  const at::AutoDispatchBelowADInplaceOrView guard;
  const at::Tensor result =
      observed_einsum(equation, operands, {.mapped = int(std::clamp<int64_t>(mapped, 0, 256))},
                      [&](at::TensorList given) { return at::native::einsum(equation, given); });
  return result.is_alias_of(operands[0]) ? result.clone() : result;
}

bool is_one_step(const Expression& expression) {
  return expression.terms.size() <= 2 && ranges::none_of(expression.terms, has_repeats);
}

at::Tensor compute_with_derivatives(std::string_view equation, at::TensorList operands, int64_t mapped) {
  const auto compute_below = [&] { return call_operator(equation, operands, mapped); };
  if (!needs_gradient(operands) && ranges::none_of(operands, has_tangent))
    return below_autograd(compute_below);
  const auto expression = parse(equation, operands);
  if (is_one_step(*expression))
    return differentiate(*expression, operands, below_autograd(compute_below), mapped > 0);
  Tensors tensors(operands.begin(), operands.end());
  return einsum(equation, tensors, {.mapped = int(mapped), .in_stages = true});
}

// The mapped axis becomes one more label, the first of the result.
at::Tensor compute_mapped(std::string_view equation, at::TensorList operands, int64_t mapped) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, "einsum: a tensor has escaped from inside vmap");
  if (!at::functorch::isBatchedAtLevel(operands, layer->layerId()))
    return call_operator(equation, operands, mapped);

  Expression expression = *parse(equation, operands);
  ++expression.rank;
  ++expression.label_count;
  Tensors unwrapped;
  for (Labels& term : expression.terms) {
    auto [tensor, axis] = at::functorch::unwrapTensorAtLevel(operands[unwrapped.size()], layer->layerId());
    for (int& label : term) ++label;
    if (axis) term.insert(term.begin() + *axis, 0);
    unwrapped.push_back(std::move(tensor));
  }
  return at::functorch::makeBatched(call_operator(spell(expression), unwrapped, mapped + 1), 0,
                                    layer->layerId());
}

TORCH_LIBRARY(fasteinsum, library) {
  library.def("einsum(str equation, Tensor[] operands, int mapped=0) -> Tensor");
  library.impl("einsum", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(compute));
  library.impl("einsum", c10::DispatchKey::Autograd, TORCH_FN(compute_with_derivatives));
  library.impl("einsum", c10::DispatchKey::FuncTorchBatched, TORCH_FN(compute_mapped));
  for (c10::DispatchKey lazy : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative})
    library.impl("einsum", lazy, torch::CppFunction::makeFallthrough());
  library.def("contract(str equation, Tensor left, Tensor right) -> Tensor",
              [](std::string_view equation, const at::Tensor& left, const at::Tensor& right) {
                return call_operator(equation, {left, right});
              });
}

}  // namespace

at::Tensor call_operator(std::string_view equation, at::TensorList operands, int64_t mapped) {
  static const auto handle =
      c10::Dispatcher::singleton().findSchemaOrThrow("fasteinsum::einsum", "").typed<decltype(compute)>();
  return handle.call(equation, operands, mapped);
}

}  // namespace fasteinsum
