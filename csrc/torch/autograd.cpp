#include "torch/autograd.h"

#include <ATen/ExpandUtils.h>
#include <ATen/FuncTorchTLS.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/einsum_native.h>
#include <ATen/ops/real.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include "torch/operator.h"

namespace fasteinsum {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What backward needs of an operand that it may not have saved. It travels as a list of
// integers, since compiled autograd can handle no opaque object.
struct Memo {
  Labels term;
  // The gradient is constant along an axis that was summed alone, and summed along one that was broadcast.
  // Along the others it varies, and only they are steps' business.
  Labels varying;
  at::DimVector sizes, varying_sizes, varying_strides, constant_axes;
  bool is_complex;

  static void write(std::vector<int64_t>& words, const Expression& expression, at::TensorList operands,
                    size_t index, const at::Tensor& result) {
    const Labels &term = expression.terms[index], &other = expression.terms[operands.size() - 1 - index];
    const at::Tensor& operand = operands[index];
    words.insert(words.end(), {operand.is_complex(), int64_t(term.size())});
    for (size_t axis = 0; axis < term.size(); ++axis) {
      const int label = term[axis];
      const size_t other_axis = std::ranges::find(other, label) - other.begin();
      const c10::SymInt size = operand.sym_size(axis);
      const bool varies = label < expression.rank ? size == result.sym_size(label)
                                                  : operands.size() == 2 && other_axis < other.size() &&
                                                        size == operands[1 - index].sym_size(other_axis);
      // Under a compiler sizes may be symbolic, and layouts are not ours to choose.
      words.insert(
          words.end(),
          {label, varies, varies ? size.maybe_as_int().value_or(-1) : size.guard_int(__FILE__, __LINE__),
           operand.sym_stride(axis).maybe_as_int().value_or(0)});
    }
  }

  explicit Memo(const int64_t*& word) : is_complex(*word++) {
    const int64_t axes = *word++;
    term.reserve(axes), varying.reserve(axes);
    for (int64_t axis = 0; axis < axes; ++axis, word += 4) {
      term.push_back(word[0]), sizes.push_back(word[1] ? -1 : word[2]);
      if (word[1])
        varying.push_back(word[0]), varying_sizes.push_back(word[2]), varying_strides.push_back(word[3]);
      else
        constant_axes.push_back(axis);
    }
  }
};

// A derivative's operands can be anything, such as a subclass, and it can run under a mode. If a compiler has
// `traced` our operator, it is to see that again, but it fuses steps without a sum better than we can.
at::Tensor contract_any(const Expression& expression, at::TensorList operands, const Request& request,
                        bool traced) {
  if (!obstacle(operands)) return contract(expression, operands, request);
  if (traced && expression.label_count > expression.rank) return call_operator(spell(expression), operands);
  TORCH_CHECK(expression.label_count <= 52,
              "einsum: under a mode or with a subclass, a derivative takes at most 52 labels a step");
  const at::ScalarType type =
      c10::promoteTypes(operands.front().scalar_type(), operands.back().scalar_type());
  Tensors promoted;
  for (const at::Tensor& operand : operands) promoted.push_back(operand.resolve_neg().to(type));
  // Past the dispatcher, because the vmap behind is_grads_batched has no rule for einsum itself.
  return at::native::einsum(spell(expression), promoted);
}

at::Tensor gradient_of(const Memo& own, const Memo* other, const at::Tensor& other_value,
                       const at::Tensor& cotangent, int rank, bool traced) {
  at::Tensor gradient = cotangent;
  if (other) {
    Labels result(rank);
    std::iota(result.begin(), result.end(), 0);
    // A gradient that lies like its operand is accumulated without a copy.
    const Sizes dense = traced ? Sizes() : at::infer_dense_strides(own.varying_sizes, own.varying_strides);
    gradient = contract_any(renumbered({std::move(result), other->term}, own.varying),
                            {cotangent, other_value.is_complex() ? other_value.conj() : other_value},
                            {other_value.device(), std::nullopt, Request::Layout::Preferred, dense}, traced);
  } else if (!std::ranges::is_sorted(own.varying)) {
    gradient = gradient.permute(at::DimVector(own.varying.begin(), own.varying.end()));
  }
  if (gradient.is_complex() && !own.is_complex) gradient = at::real(gradient);
  for (int64_t axis : own.constant_axes) gradient = gradient.unsqueeze(axis);
  return own.constant_axes.empty() ? gradient : gradient.expand(own.sizes);
}

// The step is linear in each operand.
at::Tensor tangent_of(const Expression& expression, at::TensorList operands, const at::Tensor& result) {
  at::Tensor total;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!has_tangent(operands[i])) continue;
    Tensors factors;
    for (size_t j = 0; j < operands.size(); ++j)
      factors.push_back(j == i ? operands[j]._fw_grad(0) : operands[j]._fw_primal(0));
    const at::Tensor part = contract_any(expression, factors, {result.device()}, false);
    total = total.defined() ? total.add(part) : part;
  }
  return total.to(result.scalar_type());
}

}  // namespace

// Its name shows as the result's grad_fn. The result is there before it, so it only records.
struct Einsum : torch::autograd::Function<Einsum> {
  static at::Tensor forward(AutogradContext* context, at::TensorList operands, const Expression* expression,
                            const at::Tensor* result, bool traced) {
    std::vector<int64_t> words;
    words.reserve(48);
    words = {expression->rank, int64_t(operands.size()), traced};
    for (size_t i = 0; i < operands.size(); ++i) Memo::write(words, *expression, operands, i, *result);
    context->saved_data["step"] = std::move(words);
    context->set_materialize_grads(false);
    if (operands.size() == 2) {
      const auto needed = [&](int i) {
        if (!operands[1 - i].requires_grad()) return at::Tensor();
        return operands[i].is_inference() ? operands[i].clone() : operands[i];  // which cannot be saved
      };
      context->save_for_backward({needed(0), needed(1)});
    }
    return *result;
  }

  static variable_list backward(AutogradContext* context, variable_list cotangents) {
    const std::vector<int64_t> words = context->saved_data["step"].toIntVector();
    const int rank = words[0], count = words[1], traced = words[2];
    variable_list gradients(count + 3);
    if (!cotangents[0].defined()) return gradients;
    interpreter->poll();
    const int64_t* word = words.data() + 3;
    const Memo first(word);
    if (count == 1) {
      gradients[0] = gradient_of(first, nullptr, {}, cotangents[0], rank, traced);
      return gradients;
    }
    const Memo second(word);
    const variable_list saved = context->get_saved_variables();
    if (context->needs_input_grad(0))
      gradients[0] = gradient_of(first, &second, saved[1], cotangents[0], rank, traced);
    if (context->needs_input_grad(1))
      gradients[1] = gradient_of(second, &first, saved[0], cotangents[0], rank, traced);
    return gradients;
  }
};

at::Tensor contract(const Expression& expression, at::TensorList operands, const Request& request) {
  if (is_transformed(operands)) {
    Tensors converted;  // the operator takes no options
    for (const at::Tensor& operand : operands)
      converted.push_back(request.type ? operand.to(scalar_type_of(*request.type)) : operand);
    // An equation has no way to make an axis of size 1.
    Expression complete = expression;
    for (int label = 0; label < expression.rank; ++label) {
      if (std::ranges::count(expression.terms.front(), label) ||
          std::ranges::count(expression.terms.back(), label))
        continue;
      complete.terms[0].push_back(label), converted[0] = converted[0].unsqueeze(-1);
    }
    at::Tensor result = call_operator(spell(complete), converted);
    if (request.type) result = result.to(scalar_type_of(*request.type));
    const bool is_exact = request.layout == Request::Layout::Exact;
    return is_exact && at::geometry_is_contiguous(result.sizes(), request.strides) ? result.contiguous()
                                                                                   : result;
  }
  static const Path kNoPair, kOnePair = {{0, 1}};
  const at::Tensor result =
      run(*plan_part(expression, operands_of(operands), operands.size() == 2 ? kOnePair : kNoPair, request),
          operands);
  return needs_gradient(operands) ? Einsum::apply(operands, &expression, &result, false) : result;
}

at::Tensor differentiate(const Expression& expression, at::TensorList operands, const at::Tensor& computed) {
  at::Tensor result = computed;
  if (needs_gradient(operands)) {
    const bool traced = obstacle(operands);
    // A Function refuses both transforms and tangents, as it cannot know that they have been seen to.
    auto transforms = std::move(at::functorch::functorchTLSAccessor());
    const auto restore =
        c10::make_scope_exit([&] { at::functorch::functorchTLSAccessor() = std::move(transforms); });
    const c10::AutoFwGradMode without_tangents(false);
    result = Einsum::apply(operands, &expression, &computed, traced);
  }
  if (std::ranges::any_of(operands, has_tangent))
    result._set_fw_grad(tangent_of(expression, operands, result), 0, false);
  return result;
}

}  // namespace fasteinsum
