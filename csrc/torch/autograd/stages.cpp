#include "torch/autograd/stages.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "torch/autograd/node.h"
#include "torch/autograd/semirings/operators.h"
#include "torch/compat/saving.h"

namespace fasteinsum {
namespace {

// Returns whether that made a new tensor.
bool lower(at::Tensor& operand, at::ScalarType type) {
  if (!operand.is_floating_point() || operand.scalar_type() == at::kDouble || operand.scalar_type() == type)
    return false;
  operand = operand.resolve_neg().to(type);
  return true;
}

bool is_matrix_product(const Expression& expression, at::TensorList operands) {
  const auto holds = [&](int i, int label) {
    const size_t axis = ranges::find(expression.terms[i], label) - expression.terms[i].begin();
    return axis < expression.terms[i].size() && operands[i].size(axis) != 1;
  };
  for (int label = expression.rank; operands.size() == 2 && label < expression.label_count; ++label) {
    if (holds(0, label) && holds(1, label)) return true;
  }
  return false;
}

// Nothing leaves the type to the operands. Integers alone need one in which their sums do not wrap.
std::optional<Element> type_under_autocast(at::TensorList operands) {
  const auto is_exact = [](const at::Tensor& operand) {
    return is_integer(*element_of(operand.scalar_type()));
  };
  return ranges::all_of(operands, is_exact) ? std::optional(Element::I64) : std::nullopt;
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

at::Tensor take_diagonals(at::Tensor operand, Labels& term) {
  for (int axis = term.size() - 1; axis > 0; --axis) {
    const int first = ranges::find(term, term[axis]) - term.begin();
    if (first == axis) continue;
    operand = operand.diagonal(0, first, axis);
    if (first != operand.dim() - 1) operand = operand.movedim(-1, first);
    term.erase(term.begin() + axis);
  }
  return operand;
}

at::Tensor view_of(const Plan& plan, const at::Tensor& operand) {
  // Where torch's dispatcher skips autograd, it resolves a lazy conjugate or negation in a copy.
  if ((operand.is_conj() || operand.is_neg()) && (c10::InferenceMode::is_enabled() || operand.is_inference()))
    return view_of(plan, operand.resolve_conj().resolve_neg());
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

at::Tensor run_stages(const Plan& plan, Tensors tensors, std::optional<Element> asked_type,
                      std::optional<at::ScalarType> lowered) {
  const c10::Device device = tensors[0].device();
  InlineVector<Saving, 12> saving;
  choose_saving(plan.original, tensors, lowered, saving);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!has_repeats(plan.expression->terms[i])) continue;
    Labels term = plan.expression->terms[i];
    tensors[i] = take_diagonals(std::move(tensors[i]), term);
  }
  for (const Stage& stage : plan.stages) {
    Tensors operands;
    InlineVector<Saving, 4> ways;
    for (size_t source : stage.operands) {
      operands.push_back(std::move(tensors[source]));
      ways.push_back(source < saving.size() ? saving[source] : Saving::AsItIs);
    }
    Request step = request_on(device);
    const bool is_last = &stage == &plan.stages.back();
    step.type = lowered && !is_integer(plan.type) && !asked_type ? type_under_autocast(operands) : plan.type;
    step.result_order = is_last ? ResultOrder::Exact : ResultOrder::Preferred;
    if (is_last) step.strides = plan.strides;
    step.spelling.adds_to_zero = is_last && !plan.original.ends_in_product;
    if (operands.size() > 2) {
      step.original_path = stage.path;
      step.leeway = plan.leeway;
    }
    if (lowered && is_matrix_product(stage.expression, operands)) {
      for (int i : {0, 1}) {
        if (lower(operands[i], *lowered)) ways[i] = Saving::AsItIs;
      }
    }
    tensors.push_back(contract(stage.expression, operands, step, ways));
    if (!is_last) poll_signals();
  }
  return std::move(tensors.back());
}

at::Tensor run_stages_in_semiring(const Plan& plan, Tensors tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    Labels term = plan.expression->terms[i];
    tensors[i] = take_diagonals(std::move(tensors[i]), term);
  }
  for (const Stage& stage : plan.stages) {
    Tensors operands;
    for (size_t i = 0; i < stage.expression.terms.size(); ++i)
      operands.push_back(std::move(tensors[stage.operands[i]]));
    tensors.push_back(contract_in_semiring(stage.expression, operands, plan.semiring, plan.type));
    poll_signals();
  }
  return tensors.back().to(scalar_type_of(plan.type));
}

}  // namespace fasteinsum
