#include "torch/autograd/record.h"

#include <ATen/FuncTorchTLS.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

namespace fasteinsum {
namespace {

// In the order of NodeKind.
constexpr void (*kRules[])(Backward&) = {product_gradients,      sparse_gradients,
                                         log_product_gradients,  weighed_terms_gradients,
                                         best_product_gradients, attention_gradients};

struct Recording {
  NodeKind kind;
  const at::Tensor& result;
  variable_list saved;
  c10::IValue facts;
};

}  // namespace

// Its name shows as the result's grad_fn.
struct Einsum : torch::autograd::Function<Einsum> {
  using Context = torch::autograd::AutogradContext;

  static at::Tensor forward(Context* context, at::TensorList inputs, Recording* recording) {
    context->saved_data["kind"] = int64_t(recording->kind);
    context->saved_data["inputs"] = int64_t(inputs.size());
    context->saved_data["facts"] = std::move(recording->facts);
    context->set_materialize_grads(false);
    context->save_for_backward(std::move(recording->saved));
    return recording->result;
  }

  static variable_list backward(Context* context, variable_list cotangents) {
    auto& data = context->saved_data;
    Backward backward = {*context, data.at("facts"), cotangents[0],
                         variable_list(data.at("inputs").toInt() + 1)};
    if (cotangents[0].defined()) kRules[data.at("kind").toInt()](backward);
    return std::move(backward.gradients);
  }
};

at::Tensor record(NodeKind kind, at::TensorList inputs, const at::Tensor& result, variable_list saved,
                  c10::IValue facts) {
  // Inside an operator, a Function would refuse both transforms and tangents, as it cannot know that they
  // have been seen to.
  auto transforms = std::move(at::functorch::functorchTLSAccessor());
  const auto restore =
      c10::make_scope_exit([&] { at::functorch::functorchTLSAccessor() = std::move(transforms); });
  const c10::AutoFwGradMode without_tangents(false);
  Recording recording = {kind, result, std::move(saved), std::move(facts)};
  return Einsum::apply(inputs, &recording);
}

}  // namespace fasteinsum
