#include "torch/autograd.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/einsum_native.h>
#include <ATen/ops/real.h>
#include <torch/csrc/autograd/custom_function.h>

namespace fasteinsum {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What backward needs of an operand that it may not have saved. It travels as a list of
// integers, since compiled autograd can handle no opaque object.
struct Memo {
  Labels term;
  at::DimVector sizes, strides;
  bool is_complex;

  static void write(std::vector<int64_t>& words, const Labels& term, const at::Tensor& operand) {
    words.push_back(operand.is_complex());
    words.push_back(term.size());
    for (size_t axis = 0; axis < term.size(); ++axis)
      words.insert(words.end(), {term[axis], operand.size(axis), operand.stride(axis)});
  }

  explicit Memo(const int64_t*& word) : is_complex(*word++) {
    term.reserve(*word);
    for (int64_t axes = *word++; axes > 0; --axes, word += 3) {
      term.push_back(word[0]), sizes.push_back(word[1]), strides.push_back(word[2]);
    }
  }
};

// For a cotangent that is batched, dual or a subclass, or a backward pass under a mode.
at::Tensor contract_by_torch(const Expression& expression, const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(expression.label_count <= 52,
              "einsum: under a transform or a mode, backward takes at most 52 labels a step");
  const auto letter = [](int label) -> char { return label < 26 ? 'A' + label : 'a' + label - 26; };
  std::string equation;
  for (const Labels& term : expression.terms) {
    for (int label : term) equation += letter(label);
    equation += &term == &expression.terms.back() ? "->" : ",";
  }
  for (int label = 0; label < expression.rank; ++label) equation += letter(label);
  const at::ScalarType type = c10::promoteTypes(a.scalar_type(), b.scalar_type());
  // Past the dispatcher, because the vmap behind is_grads_batched has no rule for einsum itself.
  return at::native::einsum(equation, {a.resolve_neg().to(type), b.resolve_neg().to(type)});
}

at::Tensor gradient_of(const Memo& own, const Memo* other, const at::Tensor& other_value,
                       const at::Tensor& cotangent, int rank) {
  Labels result(rank);
  std::iota(result.begin(), result.end(), 0);
  const auto size_elsewhere = [&](int label) -> int64_t {
    if (label < rank) return cotangent.sym_size(label).guard_int(__FILE__, __LINE__);
    const size_t axis = other ? std::ranges::find(other->term, label) - other->term.begin() : 0;
    return other && axis < other->term.size() ? other->sizes[axis] : -1;
  };
  // The gradient is constant along an axis that was summed alone, and summed along one that was broadcast.
  Labels varying;
  at::DimVector sizes, strides, constant_axes;
  for (size_t axis = 0; axis < own.term.size(); ++axis) {
    if (size_elsewhere(own.term[axis]) == own.sizes[axis]) {
      varying.push_back(own.term[axis]), sizes.push_back(own.sizes[axis]),
          strides.push_back(own.strides[axis]);
    } else {
      constant_axes.push_back(axis);
    }
  }

  at::Tensor gradient = cotangent;
  if (other) {
    const Expression expression = renumbered({std::move(result), other->term}, varying);
    const at::Tensor factor = other_value.is_complex() ? other_value.conj() : other_value;
    if (thread_obstacle() || tensor_obstacle(cotangent, factor.device()) ||
        tensor_obstacle(factor, factor.device())) {
      gradient = contract_by_torch(expression, cotangent, factor);
    } else {
      // A gradient that lies like its operand is accumulated without a copy.
      const std::vector<int64_t> dense = at::infer_dense_strides(sizes, strides);
      gradient = contract(expression, {cotangent, factor},
                          {factor.device(), std::nullopt, Request::Layout::Preferred, dense});
    }
  } else if (!std::ranges::is_sorted(varying)) {
    gradient = gradient.permute(at::DimVector(varying.begin(), varying.end()));
  }
  if (gradient.is_complex() && !own.is_complex) gradient = at::real(gradient);
  for (int64_t axis : constant_axes) gradient = gradient.unsqueeze(axis);
  return constant_axes.empty() ? gradient : gradient.expand(own.sizes);
}

}  // namespace

// Its name shows as the result's grad_fn.
struct Einsum : torch::autograd::Function<Einsum> {
  static at::Tensor forward(AutogradContext* context, at::TensorList operands, const Plan* plan) {
    std::vector<int64_t> words = {plan->expression->rank, int64_t(operands.size())};
    words.reserve(32);
    for (size_t i = 0; i < operands.size(); ++i) Memo::write(words, plan->expression->terms[i], operands[i]);
    context->saved_data["step"] = std::move(words);
    context->set_materialize_grads(false);
    if (operands.size() == 2) {
      const auto needed = [&](int i) {
        if (!operands[1 - i].requires_grad()) return at::Tensor();
        return operands[i].is_inference() ? operands[i].clone() : operands[i];  // which cannot be saved
      };
      context->save_for_backward({needed(0), needed(1)});
    }
    return run(*plan, operands);
  }

  static variable_list backward(AutogradContext* context, variable_list cotangents) {
    const std::vector<int64_t> words = context->saved_data["step"].toIntVector();
    const int rank = words[0], count = words[1];
    variable_list gradients(count + 1);
    if (!cotangents[0].defined()) return gradients;
    interpreter->poll();
    const int64_t* word = words.data() + 2;
    const Memo first(word);
    if (count == 1) {
      gradients[0] = gradient_of(first, nullptr, {}, cotangents[0], rank);
      return gradients;
    }
    const Memo second(word);
    const variable_list saved = context->get_saved_variables();
    if (context->needs_input_grad(0))
      gradients[0] = gradient_of(first, &second, saved[1], cotangents[0], rank);
    if (context->needs_input_grad(1))
      gradients[1] = gradient_of(second, &first, saved[0], cotangents[0], rank);
    return gradients;
  }
};

at::Tensor contract(const Expression& expression, at::TensorList operands, const Request& request) {
  static const Path kNoPair, kOnePair = {{0, 1}};
  const auto plan =
      plan_part(expression, operands_of(operands), operands.size() == 2 ? kOnePair : kNoPair, request);
  return needs_gradient(operands) ? Einsum::apply(operands, plan.get()) : run(*plan, operands);
}

}  // namespace fasteinsum
