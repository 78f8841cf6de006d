// A call goes through three decisions, in this order:
//
//   what watches it?    a transform: our operator, unless it has options
//                       autograd or autocast: a plan in stages
//                       nothing: a plan with one program
//   who is better?      torch, for narrow integers and for some gradients on a GPU
//   what is the plan?   a view, slices, stages or one program
#include "torch/entry.h"

#include "engine/run.h"
#include "torch/autograd/node.h"
#include "torch/autograd/operator.h"
#include "torch/autograd/stages.h"
#include "torch/binding.h"
#include "torch/run.h"

namespace fasteinsum {
namespace {

// Whatever has to see a call's steps.
struct Watchers {
  bool transform = false, autograd = false;
  std::optional<at::ScalarType> lowered = std::nullopt;  // by autocast
  bool empty_semiring = false;                           // whose sums no kernel has

  bool need_stages() const { return transform || autograd || lowered || empty_semiring; }
};

// Whether torch's path might multiply two integers in a dtype that is narrower than the `result`.
bool torch_may_wrap(at::TensorList operands, Element result) {
  const auto is_narrow = [&](const at::Tensor& operand) {
    const Element type = *element_of(operand.scalar_type());
    return type != Element::Bool && type < Element::I64 && type != result;
  };
  return operands.size() > 2 && ranges::count_if(operands, is_narrow) >= 2;
}

bool suits_operator(at::TensorList operands, const Options& options) {
  if (options.spelling.stands_in && torch_may_wrap(operands, Element::I64)) return false;
  return !options.in_stages && operands.size() > 1 && options.keywords->order.is_automatic() &&
         !options.type && options.keywords->semiring == Semiring::Plain;
}

// Under vmap, torch's path is that of one sample, which the operator will no longer be able to tell.
at::Tensor run_as_operator(std::string_view equation, at::TensorList operands, const Options& options) {
  if (operands.size() == 2)
    return call_operator(equation, operands, options.mapped, {}, options.spelling.layout == Spelling::Rows);
  const SharedPlan plan = plan_in_stages(equation, operands, options);
  return call_operator(equation, operands, options.mapped, plan->original.path, !options.spelling.stands_in);
}

SharedPlan plan_for(std::string_view equation, at::TensorList operands, const Options& options,
                    const Watchers& watchers) {
  const Keywords& keywords = *options.keywords;
  Request request = request_on(operands[0].device());
  request.type = options.type;
  request.scaled = keywords.scaling.has_value();
  request.may_view = !options.out && !request.scaled;
  request.semiring = keywords.semiring;
  request.in_stages = watchers.need_stages();
  request.is_lowered = watchers.lowered.has_value();
  request.spelling = options.spelling;
  request.expression = options.expression;
  request.decision = options.decision;
  request.original_path = options.original_path;
  request.leeway = options.leeway;
  request.mapped = options.mapped;
  if (!watchers.transform) {
    request.memory_limit = options.spelling.stands_in ? limit_of_patch.load() : keywords.memory_limit;
    request.cuts = keywords.cuts;
  }
  request.addend_strides = options.addend_strides;
  if (request.semiring != Semiring::Plain) request.result_order = ResultOrder::Rows;
  if (options.out) {
    request.result_order = ResultOrder::Exact;
    request.strides = operand_of(*options.out).strides;
  }
  return with_torchs_errors([&] {
    return plan_call(tensor_binding(), equation, TensorOperands(operands, request.in_stages), keywords.order,
                     request);
  });
}

// ATen writes only to a dense result.
bool device_can_write(const at::Tensor& out) {
  const Hardware hardware = hardware_of(out.device().type());
  const bool offset_is_safe = out.storage_offset() == 0 || !lowering_for(hardware).needs_whole_result;
  return out.numel() > 0 &&
         (runs_natively(hardware) || (out.is_non_overlapping_and_dense() && offset_is_safe));
}

Answer by_torch_if_better(std::string_view equation, const Plan& plan, at::TensorList operands,
                          const Options& options, const Watchers& watchers) {
  if (plan.original.is_faster && !watchers.lowered && plan.cuts.empty() &&
      ranges::none_of(operands, &at::Tensor::is_inference)) {
    note_fallback("a product with gradients, for which torch copies less");
    return torchs_einsum(spell(*plan.expression), operands, plan.path);
  }
  if (!options.spelling.stands_in || !plan.original.is_known || !torch_may_wrap(operands, plan.type))
    return std::nullopt;
  try {
    const at::Tensor result = torchs_einsum(equation, operands, plan.original.path);
    note_fallback("narrow integers, which may wrap on torch's path");
    return result;
  } catch (const c10::Error&) {
    return std::nullopt;  // torch refuses these dtypes together
  }
}

Answer run_program(const Plan& plan, at::TensorList operands, const Options& options) {
  const at::Tensor* out = options.out;
  const Keywords& keywords = *options.keywords;
  if (!keywords.can_scale(plan.type) || (plan.checks_range && (keywords.adds_to_out() || options.addend)))
    return std::nullopt;
  if (out && (out->sizes() != plan.sizes || out->scalar_type() != scalar_type_of(plan.type)))
    return std::nullopt;
  if (out) {
    check_storage(*out);
    if (!options.spelling.is_below_autograd) out->unsafeGetTensorImpl()->bump_version();
  }
  at::Tensor result = out ? *out : allocate(plan.sizes, plan.strides, plan.type, operands[0].device());
  Tensors with_addend;
  if (options.addend) {
    with_addend.append(operands.begin(), operands.end());
    with_addend.push_back(*options.addend);
  }
  run_into(plan, options.addend ? with_addend : operands, result,
           keywords.scaling ? &*keywords.scaling : nullptr, !options.spelling.is_below_autograd);
  return result;
}

Answer run_plan(const Plan& plan, const Tensors& operands, const Options& options, const Watchers& watchers) {
  if (plan.is_view()) return view_of(plan, operands[0]);
  if (plan.program) return run_program(plan, operands, options);
  if (!plan.cuts.empty()) return run_in_slices(plan, operands, options.spelling, watchers.lowered);
  if (plan.semiring != Semiring::Plain) return run_stages_in_semiring(plan, operands);
  return run_stages(plan, operands, options.type, watchers.lowered);
}

}  // namespace

SharedPlan plan_in_stages(std::string_view equation, at::TensorList operands, const Options& options) {
  return plan_for(equation, operands, options, {.transform = true});
}

Answer einsum(std::string_view equation, Tensors& operands, const Options& options,
              c10::function_ref<void()> before_long_work) {
  const Keywords& keywords = *options.keywords;
  const Uninterrupted like_original(options.spelling.stands_in);
  const bool needs_one_program = options.out || keywords.scaling || options.addend;
  Watchers watchers = {.transform = is_transformed(operands)};
  if (watchers.transform && (needs_one_program || keywords.memory_limit != kNoLimit)) return std::nullopt;
  if (watchers.transform && suits_operator(operands, options))
    return run_as_operator(equation, operands, options);

  RECORD_FUNCTION("fasteinsum::einsum", profiled_inputs(equation, operands));
  if (keywords.semiring == Semiring::Plain) {
    watchers.lowered = apply_autocast(operands);
  } else {
    for (at::Tensor& operand : operands) {
      operand = operand.resolve_neg();
      watchers.empty_semiring |= operand.numel() == 0;
    }
  }
  watchers.autograd = needs_gradient(operands);
  if (watchers.need_stages() && needs_one_program) return std::nullopt;
  if (options.out && !(may_write_into(*options.out, operands) && device_can_write(*options.out)))
    return std::nullopt;

  const SharedPlan plan = plan_for(equation, operands, options, watchers);
  if (!plan) return std::nullopt;
  if (!plan->stages.empty() || (plan->program && plan->program->cycles() >= kCyclesOfLongWork))
    before_long_work();
  if (Answer torchs = by_torch_if_better(equation, *plan, operands, options, watchers)) return torchs;
  Answer ours = run_plan(*plan, operands, options, watchers);
  if (ours) note_call(*plan, options.spelling);
  return ours;
}

}  // namespace fasteinsum
