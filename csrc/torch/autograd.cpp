#include "torch/autograd.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/einsum_native.h>
#include <ATen/ops/real.h>
#include <torch/csrc/autograd/custom_function.h>

#include "engine/notes.h"
#include "torch/operator.h"

namespace fasteinsum {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What backward needs of an operand that it may not have saved. It travels as a list of
// integers, since compiled autograd can handle no opaque object.
struct OperandRecord {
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
      const size_t other_axis = ranges::find(other, label) - other.begin();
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

  explicit OperandRecord(const int64_t*& word) : is_complex(*word++) {
    const int64_t axes = *word++;
    term.reserve(axes);
    varying.reserve(axes);
    for (int64_t axis = 0; axis < axes; ++axis, word += 4) {
      term.push_back(word[0]);
      sizes.push_back(word[1] ? -1 : word[2]);
      if (word[1]) {
        varying.push_back(word[0]);
        varying_sizes.push_back(word[2]);
        varying_strides.push_back(word[3]);
      } else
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
  note_fallback("a derivative under a mode, or with a subclass");
  // Past the dispatcher, because the vmap behind is_grads_batched has no rule for einsum itself.
  return at::native::einsum(spell(expression), promoted);
}

at::Tensor gradient_of(const OperandRecord& own, const OperandRecord* other, const at::Tensor& other_value,
                       const at::Tensor& cotangent, int rank, bool traced) {
  at::Tensor gradient = cotangent;
  if (other) {
    Labels result(rank);
    std::iota(result.begin(), result.end(), 0);
    // A gradient that lies like its operand is accumulated without a copy.
    const Sizes dense = traced ? Sizes() : at::infer_dense_strides(own.varying_sizes, own.varying_strides);
    Request request = request_on(other_value.device());
    request.result_order = ResultOrder::Preferred;
    request.strides = dense;
    gradient = contract_any(renumbered({std::move(result), other->term}, own.varying),
                            {cotangent, other_value.is_complex() ? other_value.conj() : other_value}, request,
                            traced);
  } else if (!ranges::is_sorted(own.varying)) {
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
    at::Tensor part = contract_any(expression, factors, request_on(result.device()), false);
    if (obstacle(factors))
      part = part.clone();  // it may be one of torch's zero tensors, which cannot be changed
    // torch also multiplies by the other operand's tangent of zeros, so its tangent has a gradient for this
    // one.
    if (operands.size() == 2 && !has_tangent(operands[1 - i]) && learns_at_any_level(operands[i]))
      part = part.add(operands[i]._fw_primal(0).unsqueeze(0).narrow(0, 0, 0).sum());
    total = total.defined() ? total.add(part) : part;
  }
  return total.to(result.scalar_type());
}

}  // namespace

// Its name shows as the result's grad_fn. The result is there before it, so it only records.
struct Einsum : torch::autograd::Function<Einsum> {
  static at::Tensor forward(AutogradContext* context, at::TensorList operands, const Expression* expression,
                            const at::Tensor* result, const std::array<at::Tensor, 2>* saved, bool traced) {
    std::vector<int64_t> words;
    words.reserve(48);
    words = {expression->rank, int64_t(operands.size()), traced};
    for (size_t i = 0; i < operands.size(); ++i)
      OperandRecord::write(words, *expression, operands, i, *result);
    context->saved_data["step"] = std::move(words);
    context->set_materialize_grads(false);
    if (operands.size() == 2) context->save_for_backward({(*saved)[0], (*saved)[1]});
    return *result;
  }

  static variable_list backward(AutogradContext* context, variable_list cotangents) {
    const std::vector<int64_t> words = context->saved_data["step"].toIntVector();
    const int rank = words[0], count = words[1], traced = words[2];
    variable_list gradients(count + 4);
    if (!cotangents[0].defined()) return gradients;
    poll_signals();
    const int64_t* word = words.data() + 3;
    const OperandRecord first(word);
    if (count == 1) {
      gradients[0] = gradient_of(first, nullptr, {}, cotangents[0], rank, traced);
      return gradients;
    }
    const OperandRecord second(word);
    const variable_list saved = context->get_saved_variables();
    if (context->needs_input_grad(0))
      gradients[0] = gradient_of(first, &second, saved[1], cotangents[0], rank, traced);
    if (context->needs_input_grad(1))
      gradients[1] = gradient_of(second, &first, saved[0], cotangents[0], rank, traced);
    return gradients;
  }
};

namespace {

// The operator takes no options, and an equation has no way to make an axis of size 1.
at::Tensor contract_by_operator(Expression expression, at::TensorList operands, const Request& request,
                                std::array<Saving, 2> saving) {
  Tensors converted;
  for (size_t i = 0; i < operands.size(); ++i) {
    converted.push_back(request.type ? operands[i].to(scalar_type_of(*request.type)) : operands[i]);
    if (saving[i] == Saving::Copy && converted[i].is_same(operands[i])) converted[i] = operands[i].clone();
  }
  for (int label = 0; label < expression.rank; ++label) {
    if (ranges::count(expression.terms.front(), label) || ranges::count(expression.terms.back(), label))
      continue;
    expression.terms[0].push_back(label);
    converted[0] = converted[0].unsqueeze(-1);
  }
  at::Tensor result = call_operator(spell(expression), converted);
  if (request.type) result = result.to(scalar_type_of(*request.type));
  const at::IntArrayRef strides(request.strides.data(), request.strides.size());
  const bool wants_rows =
      request.result_order == ResultOrder::Exact && at::geometry_is_contiguous(result.sizes(), strides);
  return wants_rows ? result.contiguous() : result;
}

// Each operand is needed for the other's gradient.
template <class Save>
std::array<at::Tensor, 2> save_if_needed(at::TensorList operands, const Save& save) {
  std::array<at::Tensor, 2> saved;
  for (int i = 0; i < 2 && operands.size() == 2; ++i) {
    if (operands[1 - i].requires_grad()) saved[i] = save(i);
  }
  return saved;
}

}  // namespace

at::Tensor contract(const Expression& expression, at::TensorList operands, Request request,
                    std::array<Saving, 2> saving) {
  if (is_transformed(operands)) return contract_by_operator(expression, operands, request, saving);
  request.may_view = false;
  const at::Tensor result =
      run(*plan_part(tensor_binding(), expression, TensorOperands(operands), request), operands);
  if (!needs_gradient(operands)) return result;
  const auto saved = save_if_needed(operands, [&](int i) { return keep(operands[i], saving[i]); });
  return Einsum::apply(operands, &expression, &result, &saved, false);
}

at::Tensor differentiate(const Expression& expression, at::TensorList operands, const at::Tensor& computed,
                         bool is_mapped) {
  at::Tensor result = computed;
  if (needs_gradient(operands)) {
    const bool traced = obstacle(operands);
    // By operators, which the transforms can see. A compiler has its own way with changes in place.
    const auto saved = save_if_needed(operands, [&](int i) {
      if (traced) return operands[i];
      const bool copies =
          is_mapped || operands[i].is_inference() ||
          !torch_reads_in_place(expression, TensorOperands(operands), {{0, 1}}, Spelling::Einsum)[i];
      return copies ? operands[i].clone() : operands[i].alias();
    });
    result = record([&] { return Einsum::apply(operands, &expression, &computed, &saved, traced); });
  }
  if (ranges::any_of(operands, has_tangent))
    result._set_fw_grad(tangent_of(expression, operands, result), 0, false);
  return result;
}

}  // namespace fasteinsum
