#include "torch/autograd/semirings/operators.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <torch/library.h>

namespace fasteinsum::semirings {
namespace {

using Tensor = const at::Tensor&;

template <class Signature>
auto handle_of(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

Semiring checked_semiring(std::string_view name, Tensor operand) {
  const std::optional<Semiring> semiring = semiring_named(name);
  const auto type = element_of(operand.scalar_type());
  TORCH_CHECK(semiring && type && !is_half(*type) && has_semiring(*type, *semiring), "there is no semiring '",
              name, "' on ", operand.scalar_type());
  return *semiring;
}

template <auto Function>
auto product_by(Tensor a, Tensor b, std::string_view semiring) {
  return Function(a, b, checked_semiring(semiring, a));
}

template <auto Function>
at::Tensor weigh_by(Tensor a, Tensor b, Tensor c, Tensor u, Tensor v, int64_t last) {
  TORCH_CHECK(last >= kLeft && last <= kResult, "weigh_terms has only three summands");
  return Function({a, b, c, u, v, Side(last)});
}

void give_shape_alone(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::pop(*stack, handle.schema().arguments().size());
  const at::Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
  const c10::SymInt shape[] = {a.sym_size(0), a.sym_size(1), b.sym_size(2)};
  stack->push_back(a.new_empty_symint(shape));
  if (handle.schema().returns().size() > 1)
    stack->push_back(a.new_empty_symint(shape, a.options().dtype(at::kLong)));
}

// The mapped axis joins the batch.
void run_mapped(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, "einsum: a tensor has escaped from inside vmap");
  const int64_t level = layer->layerId();
  const std::span arguments = std::span(*stack).last(handle.schema().arguments().size());
  const auto is_mapped = [&](const c10::IValue& argument) {
    return argument.isTensor() && at::functorch::isBatchedAtLevel(argument.toTensor(), level);
  };
  if (ranges::none_of(arguments, is_mapped)) return handle.callBoxed(stack);
  const c10::SymInt batch = arguments[0].toTensor().sym_size(0);
  for (c10::IValue& argument : arguments) {
    if (!argument.isTensor()) continue;
    const auto [tensor, axis] = at::functorch::unwrapTensorAtLevel(argument.toTensor(), level);
    argument = (axis ? tensor.movedim(*axis, 0)
                     : tensor.unsqueeze(0).expand_symint({layer->batchSize(), -1, -1, -1}))
                   .flatten(0, 1);
  }
  handle.callBoxed(stack);
  for (c10::IValue& result : std::span(*stack).last(handle.schema().returns().size()))
    result = at::functorch::makeBatched(result.toTensor().unflatten_symint(0, {layer->batchSize(), batch}), 0,
                                        level);
}

TORCH_LIBRARY_FRAGMENT(fasteinsum, library) {
  using c10::DispatchKey;
  library.def("semiring_product(Tensor a, Tensor b, str semiring) -> Tensor");
  library.def("best_terms(Tensor a, Tensor b, str semiring) -> (Tensor, Tensor)");
  library.def("weigh_terms(Tensor a, Tensor b, Tensor c, Tensor u, Tensor v, int last) -> Tensor");
  library.impl("semiring_product", DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(product_by<compute_product>));
  library.impl("best_terms", DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(product_by<compute_best_terms>));
  library.impl("weigh_terms", DispatchKey::CompositeExplicitAutograd, TORCH_FN(weigh_by<compute_weighing>));
  library.impl("semiring_product", DispatchKey::Autograd, TORCH_FN(product_by<product_with_derivatives>));
  library.impl("best_terms", DispatchKey::Autograd, TORCH_FN(product_by<best_with_derivatives>));
  library.impl("weigh_terms", DispatchKey::Autograd, TORCH_FN(weigh_by<weighing_with_derivatives>));
  for (const char* name : {"semiring_product", "best_terms", "weigh_terms"}) {
    library.impl(name, torch::dispatch(DispatchKey::Meta,
                                       torch::CppFunction::makeFromBoxedFunction<give_shape_alone>()));
    library.impl(name, torch::dispatch(DispatchKey::FuncTorchBatched,
                                       torch::CppFunction::makeFromBoxedFunction<run_mapped>()));
  }
}

}  // namespace

at::Tensor product(Tensor a, Tensor b, Semiring semiring) {
  static const auto handle =
      handle_of<at::Tensor(Tensor, Tensor, std::string_view)>("fasteinsum::semiring_product");
  return handle.call(a, b, kSemiringNames[int(semiring)]);
}

std::tuple<at::Tensor, at::Tensor> best_terms(Tensor a, Tensor b, Semiring semiring) {
  static const auto handle = handle_of<std::tuple<at::Tensor, at::Tensor>(Tensor, Tensor, std::string_view)>(
      "fasteinsum::best_terms");
  return handle.call(a, b, kSemiringNames[int(semiring)]);
}

at::Tensor weigh_terms(const Weighing& sum) {
  static const auto handle =
      handle_of<at::Tensor(Tensor, Tensor, Tensor, Tensor, Tensor, int64_t)>("fasteinsum::weigh_terms");
  return handle.call(sum.left, sum.right, sum.shift, sum.left_weights, sum.right_weights, sum.added_last);
}

}  // namespace fasteinsum::semirings
