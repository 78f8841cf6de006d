#include "torch/stages.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/einsum_native.h>

#include "torch/autograd.h"

namespace fasteinsum {
namespace {

void lower(at::Tensor& operand, at::ScalarType type) {
  if (operand.is_floating_point() && operand.scalar_type() != at::kDouble)
    operand = operand.resolve_neg().to(type);
}

// Leaves each label where it first stood, in the tensor and in `term`.
at::Tensor take_diagonals(at::Tensor operand, Labels& term) {
  for (int axis = term.size() - 1; axis > 0; --axis) {
    const int first = std::ranges::find(term, term[axis]) - term.begin();
    if (first == axis) continue;
    operand = operand.diagonal(0, first, axis);
    if (first != operand.dim() - 1) operand = operand.movedim(-1, first);
    term.erase(term.begin() + axis);
  }
  return operand;
}

bool is_matrix_product(const Expression& expression, at::TensorList operands) {
  const auto holds = [&](int i, int label) {
    const size_t axis = std::ranges::find(expression.terms[i], label) - expression.terms[i].begin();
    return axis < expression.terms[i].size() && operands[i].size(axis) != 1;
  };
  for (int label = expression.rank; operands.size() == 2 && label < expression.label_count; ++label) {
    if (holds(0, label) && holds(1, label)) return true;
  }
  return false;
}

}  // namespace

bool autocast_is_on(c10::DeviceType device) {
  return !c10::impl::tls_is_dispatch_key_excluded(
      at::autocast::get_autocast_dispatch_key_from_device_type(device));
}

std::optional<at::ScalarType> apply_autocast(Tensors& operands) {
  const c10::DeviceType device = operands[0].device().type();
  if (!autocast_is_on(device)) return std::nullopt;
  const c10::DispatchKey key = at::autocast::get_autocast_dispatch_key_from_device_type(device);
  const at::ScalarType type = at::autocast::get_autocast_dtype(device);
  static const c10::OperatorHandle einsum =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::einsum", "");
  if (!einsum.hasKernelForDispatchKey(key)) return type;
  for (at::Tensor& operand : operands) lower(operand, type);
  return std::nullopt;
}

at::Tensor view_of(const Plan& plan, const at::Tensor& operand) {
  const Labels& given = plan.expression->terms[0];
  at::DimVector order(plan.expression->rank);
  const auto permuted = [&](const at::Tensor& tensor, const Labels& term) {
    for (size_t axis = 0; axis < term.size(); ++axis) order[term[axis]] = axis;
    return tensor.permute(order);
  };
  if (given.size() == order.size()) return permuted(operand, given);
  Labels term = given;
  return permuted(take_diagonals(operand, term), term);
}

at::Tensor run_stages(const Plan& plan, Tensors tensors, const Request& request,
                      std::optional<at::ScalarType> lowered) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    Labels term = plan.expression->terms[i];
    tensors[i] = take_diagonals(std::move(tensors[i]), term);
  }
  for (const Stage& stage : plan.stages) {
    std::array<at::Tensor, 2> pair;
    const at::TensorList operands(pair.data(), stage.expression.terms.size());
    for (size_t i = 0; i < operands.size(); ++i) pair[i] = std::move(tensors[stage.operands[i]]);
    Request step = {request.device, plan.type, Request::Layout::Preferred};
    if (&stage == &plan.stages.back()) step.layout = Request::Layout::Exact, step.strides = plan.strides;
    if (lowered && !is_integer(plan.type)) {
      step.type = request.type;
      if (is_matrix_product(stage.expression, operands)) lower(pair[0], *lowered), lower(pair[1], *lowered);
    }
    const bool by_torch =
        stage.is_left_to_torch && !lowered && !pair[0].is_inference() && !pair[1].is_inference();
    tensors.push_back(by_torch ? at::native::einsum(spell(stage.expression), operands)
                               : contract(stage.expression, operands, step));
    if (&stage != &plan.stages.back()) interpreter->poll();
  }
  return std::move(tensors.back());
}

}  // namespace fasteinsum
