#include "torch/entry.h"

#include <ATen/ops/einsum_native.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "engine/memory.h"
#include "engine/notes.h"
#include "engine/run.h"
#include "python/slicer.h"
#include "torch/devices.h"
#include "torch/operator.h"
#include "torch/profiler.h"
#include "torch/range.h"
#include "torch/saving.h"
#include "torch/stages.h"

namespace fasteinsum {
namespace {

bool suits_operator(at::TensorList operands, const Options& options) {
  if (options.stands_in_for_torch && torch_may_wrap(operands, Element::I64)) return false;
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
  request.on_originals_path = is_lowered;
  request.spelling = options.spelling;
  request.mapped = options.mapped;
  if (options.spelling >= Spelling::Tensordot || request.semiring != Semiring::Plain)
    request.result_order = ResultOrder::Rows;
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
  return options.sees_to_memory && may_need_slices(plan, options.stands_in_for_torch);
}

// No tensor if the call should run whole after all.
at::Tensor run_in_slices(std::string_view equation, at::TensorList operands, const Options& options,
                         const at::Tensor& out) {
  const char* searches = options.spelling == Spelling::Einsum ? "torch" : "torch in order";
  const GilHold held;
  const py::object result = ask_slicer(equation, py::cast(operands.vec()), *options.keywords, py::cast(out),
                                       options.stands_in_for_torch ? searches : nullptr);
  return result.is_none() ? at::Tensor() : result.cast<at::Tensor>();
}

at::Tensor run_whole(std::string_view equation, const Plan& plan, at::TensorList operands,
                     const Options& options) {
  const at::Tensor* out = options.out;
  if (!options.keywords->can_scale(plan.type)) return {};
  if (out && (out->sizes() != plan.sizes || out->scalar_type() != scalar_type_of(plan.type))) return {};
  if (out) check_storage(*out);
  at::Tensor result = out ? *out : allocate(plan.sizes, plan.strides, plan.type, operands[0].device());
  const std::optional<Scaling>& scaling = options.keywords->scaling;
  if (out) out->unsafeGetTensorImpl()->bump_version();
  if (asks_slicer(plan, options) && run_in_slices(equation, operands, options, result).defined())
    return result;
  run_into(plan, operands, result, scaling ? &*scaling : nullptr, options.spelling != Spelling::Bmm);
  return result;
}

// torch's format: positions in a list that loses each pair, and gains its result at the end.
Sizes positions_along(const Path& path) {
  std::vector<int> alive(2 * path.size() + 1);
  std::iota(alive.begin(), alive.end(), 0);
  Sizes positions;
  for (const auto& pair : path) {
    for (int tensor : pair) positions.push_back(ranges::find(alive, tensor) - alive.begin());
    for (int tensor : pair) std::erase(alive, tensor);
  }
  return positions;
}

// No tensor if torch refuses these dtypes together.
at::Tensor try_on_torchs_path(std::string_view equation, at::TensorList operands) try {
  const Path path = torchs_path(equation, TensorOperands(operands));
  const at::Tensor result = at::native::einsum(equation, operands, positions_along(path));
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
  const bool by_torch =
      plan.original.is_faster && !lowered && ranges::none_of(operands, &at::Tensor::is_inference);
  if (!by_torch) return run_stages(plan, operands, options.type, lowered);
  note_fallback("a product with gradients, for which torch copies less");
  return at::native::einsum(spell(*plan.expression), operands, positions_along(plan.path));
}

// No tensor if torch has to run the call again.
template <class Run>
at::Tensor unless_out_of_range(at::TensorList operands, const Options& options, const Run& run) {
  if (!options.stands_in_for_torch || operands.size() <= 2 || !operands[0].is_cpu()) return run();
  watch_range();
  at::Tensor result = run();
  const char* fault = range_fault(operands, result);
  if (!fault) return result;
  note_fallback(fault);
  return {};
}

}  // namespace

at::Tensor einsum(std::string_view equation, Tensors& tensors, const Options& options,
                  c10::function_ref<void()> before_long_work) {
  const bool transformed = is_transformed(tensors);
  const bool needs_one_program = options.out || options.keywords->scaling;
  if (transformed && !needs_one_program && suits_operator(tensors, options))
    return unless_out_of_range(tensors, options,
                               [&] { return call_operator(equation, tensors, options.mapped); });

  RECORD_FUNCTION("fasteinsum::einsum", profiled_inputs(equation, tensors));
  const bool is_plain = options.keywords->semiring == Semiring::Plain;
  const std::optional<at::ScalarType> lowered = is_plain ? apply_autocast(tensors) : std::nullopt;
  const bool in_stages =
      transformed || lowered || needs_gradient(tensors) || (!is_plain && semiring_needs_stages(tensors));
  if (in_stages && needs_one_program) return {};
  if (options.out && !(may_write_into(*options.out, tensors) && device_can_write(*options.out))) return {};

  const SharedPlan plan = with_torchs_errors([&] {
    return plan_call(tensor_binding(), equation, TensorOperands(tensors), options.keywords->order,
                     request_for(tensors, options, in_stages, lowered.has_value()));
  });
  if (plan->is_view()) return view_of(*plan, tensors[0]);
  if (in_stages || plan->program->cycles() >= kCyclesOfLongWork) before_long_work();
  if (options.stands_in_for_torch && torch_may_wrap(tensors, plan->type)) {
    if (at::Tensor result = try_on_torchs_path(equation, tensors); result.defined()) return result;
  }
  return unless_out_of_range(tensors, options, [&] {
    return in_stages ? run_in_stages(equation, *plan, tensors, options, lowered)
                     : run_whole(equation, *plan, tensors, options);
  });
}

}  // namespace fasteinsum
