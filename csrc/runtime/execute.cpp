#include "runtime/execute.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/autograd.h"
#include "runtime/host.h"
#include "runtime/tensors.h"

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

// Two storages can wrap one buffer, as torch.from_numpy makes them do, so this compares addresses.
bool may_share_memory(const at::Tensor& a, const at::Tensor& b) {
  const auto start = [](const at::Tensor& t) { return reinterpret_cast<uintptr_t>(t.storage().data()); };
  return start(a) < start(b) + b.storage().nbytes() && start(b) < start(a) + a.storage().nbytes();
}

bool elements_are_distinct(const at::Tensor& tensor) {
  Dims dims;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) > 1) dims.push_back({tensor.size(axis), {0, 0, tensor.stride(axis)}});
  }
  sort_by(dims, kResult);
  for (int i = 0; i < dims.size(); ++i) {
    if (dims[i].stride[kResult] < span_of(DimSpan(dims.begin(), i), kResult)) return false;
  }
  return true;
}

}  // namespace

std::optional<at::ScalarType> apply_autocast(Tensors& operands) {
  const c10::DeviceType device = operands[0].device().type();
  const c10::DispatchKey key = at::autocast::get_autocast_dispatch_key_from_device_type(device);
  if (c10::impl::tls_is_dispatch_key_excluded(key)) return std::nullopt;
  const at::ScalarType type = at::autocast::get_autocast_dtype(device);
  static const c10::OperatorHandle einsum =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::einsum", "");
  if (!einsum.hasKernelForDispatchKey(key)) return type;
  for (at::Tensor& operand : operands) lower(operand, type);
  return std::nullopt;
}

at::Tensor view_of(const Plan& plan, const at::Tensor& operand) {
  const Labels& given = plan.expression().terms[0];
  at::DimVector order(plan.expression().rank);
  const auto permuted = [&](const at::Tensor& tensor, const Labels& term) {
    for (size_t axis = 0; axis < term.size(); ++axis) order[term[axis]] = axis;
    return tensor.permute(order);
  };
  if (given.size() == order.size()) return permuted(operand, given);
  Labels term = given;
  return permuted(take_diagonals(operand, term), term);
}

at::Tensor run_stepwise(const Plan& plan, Tensors tensors, const Request& request,
                        std::optional<at::ScalarType> lowered) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    Labels term = plan.expression().terms[i];
    tensors[i] = take_diagonals(std::move(tensors[i]), term);
  }
  for (const Plan::Stage& stage : plan.stages()) {
    std::array<at::Tensor, 2> pair;
    const at::TensorList operands(pair.data(), stage.expression.terms.size());
    for (size_t i = 0; i < operands.size(); ++i) pair[i] = std::move(tensors[stage.operands[i]]);
    Request step = {request.device, plan.type(), Request::Layout::Preferred};
    if (&stage == &plan.stages().back()) step.layout = Request::Layout::Exact, step.strides = plan.strides();
    if (lowered && !is_integer(plan.type())) {
      step.type = request.type;
      if (is_matrix_product(stage.expression, operands)) lower(pair[0], *lowered), lower(pair[1], *lowered);
    }
    tensors.push_back(contract(stage.expression, operands, step));
    if (&stage != &plan.stages().back()) poll_interrupt();
  }
  return std::move(tensors.back());
}

bool try_run_into(const Plan& plan, at::TensorList operands, const at::Tensor& out) {
  if (plan.is_view() || tensor_obstacle(out, operands[0].device()) || out.sizes() != plan.sizes() ||
      out.numel() == 0 || out.scalar_type() != scalar_type_of(plan.type()) || out.is_conj() || out.is_neg() ||
      out.is_inference() || needs_gradient({out})) {
    return false;
  }
  if (!(plan.is_native() ? elements_are_distinct(out) : out.is_non_overlapping_and_dense())) return false;
  if (out.storage_offset() != 0 &&
      aten::traits_of(switches().lower_as.value_or(out.device().type())).needs_whole_result)
    return false;
  if (std::ranges::any_of(operands,
                          [&](const at::Tensor& operand) { return may_share_memory(operand, out); }))
    return false;
  check_storage(out);
  const Request request = {out.device().type(), plan.type(), Request::Layout::Exact, out.strides()};
  plan_step(plan.expression(), operands, plan.path(), request)->run_into(operands, out);
  out.unsafeGetTensorImpl()->bump_version();
  return true;
}

}  // namespace fasteinsum
