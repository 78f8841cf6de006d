#include "torch/autograd/node.h"

#include <ATen/ops/einsum_native.h>

#include "torch/autograd/operator.h"
#include "torch/autograd/product_rule.h"

namespace fasteinsum {
namespace {

// By operators that the transforms can see.
at::Tensor with_strides(const at::Tensor& tensor, std::span<const int64_t> strides) {
  if (ranges::equal(tensor.strides(), strides)) return tensor;
  at::DimVector order(strides.size()), back(strides.size());
  std::iota(order.begin(), order.end(), 0);
  ranges::stable_sort(order, std::greater(), [&](int64_t axis) { return strides[axis]; });
  for (size_t place = 0; place < order.size(); ++place) back[order[place]] = place;
  const at::Tensor permuted = tensor.permute(order);
  return permuted.is_contiguous() ? tensor : permuted.contiguous().permute(back);
}

// Each operand is needed for the others' gradients.
bool is_needed_for_backward(at::TensorList operands, size_t index) {
  return ranges::count_if(operands, learns_at_any_level) > learns_at_any_level(operands[index]);
}

// The operator takes no options, and an equation has no way to make an axis of size 1.
at::Tensor contract_by_operator(Expression expression, at::TensorList operands, const Request& request,
                                std::span<const Saving> saving) {
  Tensors converted;
  for (size_t i = 0; i < operands.size(); ++i) {
    converted.push_back(request.type ? operands[i].to(scalar_type_of(*request.type)) : operands[i]);
    const bool needs_copy =
        !saving.empty() && saving[i] == Saving::Copy && is_needed_for_backward(operands, i);
    if (needs_copy && converted[i].is_same(operands[i])) converted[i] = operands[i].clone();
  }
  for (int label = 0; label < expression.rank; ++label) {
    if (ranges::any_of(expression.terms, [&](const Labels& term) { return ranges::count(term, label) > 0; }))
      continue;
    expression.terms[0].push_back(label);
    converted[0] = converted[0].unsqueeze(-1);
  }
  at::Tensor result = call_operator(spell(expression), converted, 0, request.original_path);
  if (request.type) result = result.to(scalar_type_of(*request.type));
  return request.result_order == ResultOrder::Exact ? with_strides(result, request.strides) : result;
}

}  // namespace

at::Tensor contract(const Expression& expression, at::TensorList operands, Request request,
                    std::span<const Saving> saving) {
  if (is_transformed(operands)) return contract_by_operator(expression, operands, request, saving);
  request.may_view = false;
  const at::Tensor result =
      run(*plan_part(tensor_binding(), expression, TensorOperands(operands), request), operands);
  if (!needs_gradient(operands)) return result;
  const auto save = [&](int i) { return keep(operands[i], saving.empty() ? Saving::AsItIs : saving[i]); };
  return record_product(expression, operands, request, result, save_if_needed(operands, save), false);
}

at::Tensor differentiate(const Expression& expression, PathSpan path, at::TensorList operands,
                         const at::Tensor& computed, int mapped) {
  Request request = request_on(computed.device());
  if (operands.size() > 2) request.original_path = path;
  at::Tensor result = computed;
  if (needs_gradient(operands)) {
    // A compiler has its own way with changes in place.
    const bool is_traced = obstacle(operands);
    std::vector<bool> views;
    if (!is_traced)
      views =
          torch_saves_views(expression, TensorOperands(operands, true), path, Spelling::LikeEinsum, mapped);
    // By operators, which the transforms can see.
    const auto save = [&](int i) {
      return is_traced                                 ? operands[i]
             : views[i] && !operands[i].is_inference() ? operands[i].alias()
                                                       : operands[i].clone();
    };
    result =
        record_product(expression, operands, request, computed, save_if_needed(operands, save), is_traced);
  }
  if (ranges::any_of(operands, has_tangent))
    result._set_fw_grad(tangent_of(expression, operands, request).to(result.scalar_type()), 0, false);
  return result;
}

at::Tensor torchs_einsum(std::string_view equation, at::TensorList operands, PathSpan path) {
  if (operands.size() <= 2) return at::native::einsum(equation, operands);
  // torch's format: positions in a list that loses each pair, and gains its result at the end.
  std::vector<int> alive(2 * path.size() + 1);
  std::iota(alive.begin(), alive.end(), 0);
  Sizes positions;
  for (const auto& pair : path) {
    for (int tensor : pair) positions.push_back(ranges::find(alive, tensor) - alive.begin());
    for (int tensor : pair) std::erase(alive, tensor);
  }
  return at::native::einsum(equation, operands, positions);
}

}  // namespace fasteinsum
