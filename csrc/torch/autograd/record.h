// The one autograd node. A result is computed first, and then gets its history here. Each kind of node has a
// rule for its gradients, which are made of the same kinds of node, so any order of derivatives works.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>

#include "torch/tensors.h"

namespace fasteinsum {

using torch::autograd::variable_list;

enum class NodeKind { Product, Sparse, LogProduct, WeighedTerms, BestProduct, Attention };

// The `facts` are numbers, text or lists of them, since compiled autograd can handle no opaque object.
at::Tensor record(NodeKind kind, at::TensorList inputs, const at::Tensor& result, variable_list saved,
                  c10::IValue facts = {});

// What a rule gets, and where it leaves the gradients of the inputs.
struct Backward {
  torch::autograd::AutogradContext& context;
  const c10::IValue& facts;
  const at::Tensor& cotangent;
  variable_list gradients;

  variable_list saved() const { return context.get_saved_variables(); }
  bool wants(size_t input) const { return context.needs_input_grad(input); }
};

void product_gradients(Backward& backward);
void sparse_gradients(Backward& backward);
void log_product_gradients(Backward& backward);
void weighed_terms_gradients(Backward& backward);
void best_product_gradients(Backward& backward);
void attention_gradients(Backward& backward);

// For a product of several factors, where each one is needed for the others' gradients.
template <class Save>
variable_list save_if_needed(at::TensorList factors, const Save& save) {
  const auto learners = ranges::count_if(factors, &at::Tensor::requires_grad);
  variable_list saved(factors.size() > 1 ? factors.size() : 0);
  for (size_t i = 0; i < saved.size(); ++i) {
    if (learners > factors[i].requires_grad()) saved[i] = save(i);
  }
  return saved;
}

// The tangent of a product, which is linear in each operand. `multiply` also gets the one that has changed.
template <class Multiply>
at::Tensor tangent_of_product(at::TensorList operands, const Multiply& multiply) {
  at::Tensor total;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!has_tangent(operands[i])) continue;
    Tensors factors;
    for (size_t j = 0; j < operands.size(); ++j)
      factors.push_back(j == i ? operands[j]._fw_grad(0) : operands[j]._fw_primal(0));
    const at::Tensor part = multiply(factors, i);
    total = total.defined() ? total.add(part) : part;
  }
  return total;
}

inline bool has_derivatives(at::TensorList tensors) {
  return needs_gradient(tensors) || ranges::any_of(tensors, has_tangent);
}

template <class Compute>
auto below_autograd(const Compute& compute) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return compute();
}

}  // namespace fasteinsum
