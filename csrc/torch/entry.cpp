#include "torch/entry.h"

#include <ATen/record_function.h>

#include "device/devices.h"
#include "torch/operator.h"
#include "torch/stages.h"

namespace fasteinsum {
namespace {

bool suits_as_result(const at::Tensor& out, const Plan& plan, at::TensorList operands) {
  if (!may_write_into(out, operands) || out.sizes() != plan.sizes || out.numel() == 0 ||
      out.scalar_type() != scalar_type_of(plan.type))
    return false;
  const bool offset_is_safe =
      out.storage_offset() == 0 || !lowering_for(out.device().type()).needs_whole_result;
  return plan.program->is_addressed() || (out.is_non_overlapping_and_dense() && offset_is_safe);
}

}  // namespace

at::Tensor einsum(std::string_view equation, Tensors& tensors, const Options& options,
                  c10::function_ref<void()> before_long_work) {
  const bool transformed = is_transformed(tensors);
  if (transformed && options.out_or_nothing) return {};
  if (transformed && !options.in_stages && tensors.size() > 1 && options.order.is_automatic() &&
      !options.type && !options.scaling)
    return call_operator(equation, tensors, options.mapped);

  RECORD_FUNCTION("fasteinsum::einsum",
                  std::vector<c10::IValue>({std::string(equation), at::TensorList(tensors)}));
  const std::optional<at::ScalarType> lowered = apply_autocast(tensors);
  const Request request = {.device = tensors[0].device(),
                           .type = options.type,
                           .layout = options.contiguous || (options.scaling && tensors.size() == 1)
                                         ? Request::Layout::Exact
                                         : Request::Layout::Usual,
                           .in_stages = transformed || lowered || needs_gradient(tensors),
                           .mapped = options.mapped,
                           .semiring = options.semiring};
  const Operands operands = operands_of(tensors);
  const SharedPlan plan = plan_call(equation, operands, options.order, request);

  const bool has_out = options.out && plan->program && suits_as_result(*options.out, *plan, tensors);
  if (options.out_or_nothing && !has_out) return {};
  if (plan->is_view()) return view_of(*plan, tensors[0]);
  if (!plan->program || plan->program->cycles() >= kCyclesOfLongWork) before_long_work();
  if (!plan->program) {
    const Scaling* scaling = options.scaling;
    const at::Tensor result = run_stages(*plan, tensors, request, lowered);
    return scaling ? result.mul(scalar_for(plan->type, scaling->alpha, scaling->whole_alpha)) : result;
  }
  if (!has_out && !options.scaling) return run(*plan, tensors);

  std::optional<Scaling> scaling = options.scaling ? std::optional(*options.scaling) : std::nullopt;
  const at::Tensor result =
      has_out ? *options.out : allocate(plan->sizes, plan->strides, plan->type, request.device);
  if (!has_out) scaling->beta = scaling->whole_beta = 0;
  check_storage(result);
  const Request into = {.device = request.device,
                        .type = plan->type,
                        .layout = Request::Layout::Exact,
                        .strides = result.strides(),
                        .semiring = options.semiring,
                        .scaled = scaling.has_value()};
  run_into(*plan_part(*plan->expression, operands, plan->path, into), tensors, result,
           scaling ? &*scaling : nullptr);
  if (has_out) result.unsafeGetTensorImpl()->bump_version();
  return result;
}

}  // namespace fasteinsum
