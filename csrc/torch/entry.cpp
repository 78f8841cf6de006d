#include "torch/entry.h"

#include <ATen/ops/einsum_native.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "engine/memory.h"
#include "engine/notes.h"
#include "engine/run.h"
#include "python/slicer.h"
#include "torch/autograd.h"
#include "torch/devices.h"
#include "torch/operator.h"
#include "torch/profiler.h"
#include "torch/saving.h"
#include "torch/stages.h"

namespace fasteinsum {
namespace {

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

// Only the CPU's kernels have semirings, and they have no empty sums in them.
bool semiring_needs_stages(at::TensorList operands) {
  const auto needs_them = [](const at::Tensor& operand) { return operand.numel() == 0 || operand.is_neg(); };
  return !runs_natively(hardware_of(operands[0].device().type())) || ranges::any_of(operands, needs_them);
}

Request request_for(at::TensorList operands, const Options& options, bool in_stages, bool is_lowered) {
  Request request = request_on(operands[0].device());
  request.type = options.type;
  request.scaled = options.keywords->scaling.has_value();
  request.may_view = !options.out && !request.scaled;
  request.semiring = options.keywords->semiring;
  request.in_stages = in_stages;
  request.is_lowered = is_lowered;
  request.original_path = options.original_path;
  request.spelling = options.spelling;
  request.mapped = options.mapped;
  if (request.semiring != Semiring::Plain) request.result_order = ResultOrder::Rows;
  if (options.out) {
    request.result_order = ResultOrder::Exact;
    request.strides = operand_of(*options.out).strides;
  }
  return request;
}

// ATen writes only to a dense result.
bool device_can_write(const at::Tensor& out) {
  const Hardware hardware = hardware_of(out.device().type());
  const bool offset_is_safe = out.storage_offset() == 0 || !lowering_for(hardware).needs_whole_result;
  return out.numel() > 0 &&
         (runs_natively(hardware) || (out.is_non_overlapping_and_dense() && offset_is_safe));
}

bool asks_slicer(const Plan& plan, const Options& options) {
  return options.sees_to_memory && may_need_slices(plan, options.spelling.stands_in);
}

// No tensor if the call should run whole after all.
at::Tensor run_in_slices(std::string_view equation, at::TensorList operands, const Options& options,
                         const at::Tensor& out) {
  const char* searches = options.spelling.steps == Spelling::Searched ? "torch" : "torch in order";
  const GilHold held;
  const py::object result = ask_slicer(equation, py::cast(operands.vec()), *options.keywords, py::cast(out),
                                       options.spelling.stands_in ? searches : nullptr);
  return result.is_none() ? at::Tensor() : result.cast<at::Tensor>();
}

at::Tensor run_whole(std::string_view equation, const Plan& plan, at::TensorList operands,
                     const Options& options) {
  const at::Tensor* out = options.out;
  if (!options.keywords->can_scale(plan.type) || (plan.checks_range && options.keywords->adds_to_out()))
    return {};
  if (out && (out->sizes() != plan.sizes || out->scalar_type() != scalar_type_of(plan.type))) return {};
  if (out) check_storage(*out);
  at::Tensor result = out ? *out : allocate(plan.sizes, plan.strides, plan.type, operands[0].device());
  const std::optional<Scaling>& scaling = options.keywords->scaling;
  if (out) out->unsafeGetTensorImpl()->bump_version();
  if (asks_slicer(plan, options) && run_in_slices(equation, operands, options, result).defined())
    return result;
  run_into(plan, operands, result, scaling ? &*scaling : nullptr, !options.spelling.is_counted);
  return result;
}

// No tensor if torch refuses these dtypes together.
at::Tensor try_on_torchs_path(std::string_view equation, const Plan& plan, at::TensorList operands) try {
  const at::Tensor result = torchs_einsum(equation, operands, plan.original.path);
  note_fallback("narrow integers, which may wrap on torch's path");
  return result;
} catch (const c10::Error&) {
  return {};
}

at::Tensor run_in_stages(std::string_view equation, const Plan& plan, const Tensors& operands,
                         const Options& options, std::optional<at::ScalarType> lowered) {
  if (plan.semiring != Semiring::Plain) return run_stages_in_semiring(plan, operands);
  if (asks_slicer(plan, options) && !is_transformed(operands)) {
    // Slices save every operand, and torch might have saved none.
    InlineVector<Saving, 12> saving;
    choose_saving(plan.original, operands, lowered, saving);
    Tensors kept;
    for (size_t i = 0; i < operands.size(); ++i) kept.push_back(keep(operands[i], saving[i]));
    if (at::Tensor result = run_in_slices(equation, kept, options, {}); result.defined()) return result;
  }
  return run_stages(plan, operands, options.type, lowered);
}

bool is_left_to_torch(const Plan& plan, at::TensorList operands, const Options& options, bool is_lowered) {
  return plan.original.is_faster && !is_lowered && !asks_slicer(plan, options) &&
         ranges::none_of(operands, &at::Tensor::is_inference);
}

SharedPlan plan_for(std::string_view equation, at::TensorList operands, const Options& options,
                    bool in_stages, bool is_lowered) {
  return with_torchs_errors([&] {
    return plan_call(tensor_binding(), equation, TensorOperands(operands, in_stages), options.keywords->order,
                     request_for(operands, options, in_stages, is_lowered));
  });
}

// Under vmap, torch's path is that of one sample, which the operator will no longer be able to tell.
at::Tensor run_as_operator(std::string_view equation, at::TensorList operands, const Options& options) {
  if (operands.size() == 2) return call_operator(equation, operands, options.mapped);
  const SharedPlan plan = plan_in_stages(equation, operands, options);
  return call_operator(equation, operands, options.mapped, plan->original.path, !options.spelling.stands_in);
}

}  // namespace

SharedPlan plan_in_stages(std::string_view equation, at::TensorList operands, const Options& options) {
  return plan_for(equation, operands, options, true, false);
}

at::Tensor einsum(std::string_view equation, Tensors& tensors, const Options& options,
                  c10::function_ref<void()> before_long_work) {
  const bool transformed = is_transformed(tensors);
  const bool needs_one_program = options.out || options.keywords->scaling;
  if (transformed && !needs_one_program && suits_operator(tensors, options))
    return run_as_operator(equation, tensors, options);

  RECORD_FUNCTION("fasteinsum::einsum", profiled_inputs(equation, tensors));
  const bool is_plain = options.keywords->semiring == Semiring::Plain;
  const std::optional<at::ScalarType> lowered = is_plain ? apply_autocast(tensors) : std::nullopt;
  const bool in_stages =
      transformed || lowered || needs_gradient(tensors) || (!is_plain && semiring_needs_stages(tensors));
  if (in_stages && needs_one_program) return {};
  if (options.out && !(may_write_into(*options.out, tensors) && device_can_write(*options.out))) return {};

  const SharedPlan plan = plan_for(equation, tensors, options, in_stages, lowered.has_value());
  if (!plan->is_view() && (in_stages || plan->program->cycles() >= kCyclesOfLongWork)) before_long_work();
  if (options.spelling.stands_in && plan->original.is_known && torch_may_wrap(tensors, plan->type)) {
    if (at::Tensor result = try_on_torchs_path(equation, *plan, tensors); result.defined()) return result;
  }
  if (is_left_to_torch(*plan, tensors, options, lowered.has_value())) {
    note_fallback("a product with gradients, for which torch copies less");
    return torchs_einsum(spell(*plan->expression), tensors, plan->path);
  }
  at::Tensor result = plan->is_view() ? view_of(*plan, tensors[0])
                      : in_stages     ? run_in_stages(equation, *plan, tensors, options, lowered)
                                      : run_whole(equation, *plan, tensors, options);
  if (result.defined()) note_call(*plan, options.spelling);
  return result;
}

}  // namespace fasteinsum
