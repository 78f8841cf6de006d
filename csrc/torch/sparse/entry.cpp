#include "torch/sparse/entry.h"

#include <ATen/ops/stack.h>

#include "engine/sparse.h"
#include "torch/run.h"

namespace fasteinsum {
namespace {

// The device sends just three numbers that have the same exponents.
cpu::Exponents exponents_on_device(const at::Tensor& factor) {
  if (factor.numel() == 0) return {};
  const at::Tensor all = factor.detach().abs(), finite = all.nan_to_num(0, 0), greatest = finite.max();
  const at::Tensor few = at::stack({finite.where(finite.ne(0), greatest).min(), greatest, all.max()}).cpu();
  return cpu::exponents_of(scanned(few), host_machine());
}

// As SparseCall::run. A check of each step would wait for the device, so there the factors decide beforehand.
bool run_on_device(const SparseCall& call, at::TensorList factors, const Buffer* buffers,
                   const at::Tensor& result) {
  std::vector<cpu::Exponents> exponents;
  for (const at::Tensor& factor : call.plan().checks_range ? factors : at::TensorList())
    exponents.push_back(exponents_on_device(factor));
  const bool is_safe = ranges::all_of(exponents, &cpu::Exponents::is_finite) &&
                       !cpu::may_leave_range(exponents, call.plan().type);
  const SharedPlan second = is_safe ? nullptr : call.second_plan(exponents);
  const Plan& plan = is_safe ? call.plan() : *second;
  TensorWorkspace workspace(*plan.program, result.device());
  run_with(workspace, call.run_of(plan, buffers, {nullptr, &result}, poll_signals_above_autograd));
  return is_safe;
}

// The `values` are the operands. Adds the results of the program to them. Returns what SparseCall::run does.
bool run_call(const SparseCall& call, size_t factors, Tensors& values, bool in_stages) {
  const Plan& plan = call.plan();
  const c10::Device device = values[0].device();
  for (const SparseStage& stage :
       std::span(plan.sparse_stages).last(in_stages ? plan.sparse_stages.size() : 1))
    values.push_back(allocate(call.sizes_of(stage.expression.output), stage.strides, plan.type, device));
  const Buffers buffers = buffers_of(values, *plan.program);
  if (plan.program->is_addressed())
    return call.run(buffers.data(), buffers.back(), poll_signals_above_autograd);
  return run_on_device(call, at::TensorList(values).slice(0, factors), buffers.data(), values.back());
}

Tensors as_kernels_read_them(const SparseExpression& expression, at::TensorList given) {
  Tensors operands;
  for (const at::Tensor& operand : given)
    operands.push_back(operand.is_conj() || operand.is_neg() ? operand.resolve_conj().resolve_neg()
                                                             : operand);
  for (at::Tensor& indices : std::span(operands).subspan(expression.terms.size())) {
    if (indices.dim() > 1) indices = indices.contiguous();
  }
  return operands;
}

at::Tensor compute(const SparseExpression& expression, const Tensors& operands, const SparseOptions& options,
                   bool learns, c10::function_ref<void()> before_long_work) {
  Request request = request_on(operands[0].device());
  request.semiring = options.semiring;
  request.memory_limit = options.memory_limit;
  request.in_stages = learns;
  request.is_intermediate = options.is_intermediate;
  const TensorOperands described(operands);
  const SparseCall call(tensor_binding(), expression, described, request);
  if (call.is_long()) before_long_work();
  Tensors values = operands;
  const bool is_in_range = run_call(call, expression.terms.size(), values, learns);
  note_call(call.plan(), spellings::kOwnOnTensors);
  const at::Tensor result = values.pop_back_val();
  if (!learns) return is_in_range || !options.is_intermediate ? result : at::Tensor();
  return is_in_range
             ? record_sparse(expression, values, result, options.memory_limit, call.plan().sparse_stages)
             : record_sparse(expression, operands, result, options.memory_limit);
}

}  // namespace

at::Tensor sparse_einsum(const SparseExpression& expression, at::TensorList given,
                         const SparseOptions& options, c10::function_ref<void()> before_long_work) {
  const bool learns = needs_gradient(given);
  if (obstacle(given) || is_transformed(given) || (learns && options.semiring != Semiring::Plain)) {
    before_long_work();
    return call_sparse_operator(expression, given, options);
  }
  RECORD_FUNCTION("fasteinsum::sparse_einsum", std::vector<c10::IValue>(given.begin(), given.end()));
  Tensors operands = as_kernels_read_them(expression, given);
  return with_torchs_errors([&] {
    if (!learns || ranges::none_of(expression.terms, has_repeats))
      return compute(expression, operands, options, learns, before_long_work);
    return compute(without_diagonals(expression, operands), operands, options, learns, before_long_work);
  });
}

Tensors gradients_in_one_sweep(const SparseExpression& pass, at::TensorList operands,
                               const at::Tensor& cotangent, std::span<const int> factors,
                               const SparseOptions& options) {
  if (pass.patterns.empty() || factors.size() < 2 || options.memory_limit != kNoLimit) return {};
  // These factors come first, then the others, and then the cotangent.
  SparseExpression expression = {{}, {}, pass.patterns, true, true};
  Tensors values;
  const auto add = [&](const Labels& term, const at::Tensor& value) {
    expression.terms.push_back(term);
    values.push_back(value);
  };
  for (const int factor : factors) add(pass.terms[factor], operands[factor]);
  for (int factor = 0; factor < std::ssize(pass.terms); ++factor) {
    if (!ranges::count(factors, factor)) add(pass.terms[factor], operands[factor]);
  }
  add(pass.output, cotangent);
  values.append(operands.begin() + pass.terms.size(), operands.end());
  if (obstacle(values) || is_transformed(values)) return {};

  values = as_kernels_read_them(expression, values);
  Request request = request_on(cotangent.device());
  request.is_intermediate = options.is_intermediate;
  request.gradients = factors.size();
  return with_torchs_errors([&] {
    const Tensors given = values;
    const TensorOperands described(given);
    const SparseCall call(tensor_binding(), expression, described, request);
    if (!call.plan().program) return Tensors();
    RECORD_FUNCTION("fasteinsum::sparse_gradients", std::vector<c10::IValue>(given.begin(), given.end()));
    if (!run_call(call, expression.terms.size(), values, true)) return Tensors();
    note_call(call.plan(), spellings::kOwnOnTensors);
    return Tensors(values.end() - factors.size(), values.end());
  });
}

}  // namespace fasteinsum
