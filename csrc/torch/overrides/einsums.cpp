#include "torch/overrides/dispatcher.h"

#include <ATen/WrapDimUtils.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/ops/dot_ops.h>
#include <ATen/ops/einsum_native.h>
#include <ATen/ops/einsum_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/tensordot_native.h>
#include <ATen/ops/tensordot_ops.h>

#include "torch/autograd/stages.h"

namespace fasteinsum {
namespace {

void register_einsums(torch::Library& library);
Overrides einsums(register_einsums);

// Calls for every device come by.
bool is_wanted(at::TensorList operands) {
  return einsums.is_on() && !operands.empty() && operands[0].is_cpu() && !is_standing_aside();
}

// Why torch has to run the call, or nullptr. Whatever it might refuse stays with it.
const char* obstacle_in_dispatcher(at::TensorList operands) {
  if (const char* found = obstacle_to_call(operands)) return found;
  const auto is_like_first = [&](const at::Tensor& operand) {
    return operand.dtype() == operands[0].dtype();
  };
  const bool is_alike = ranges::all_of(operands, is_like_first) && operands[0].scalar_type() != at::kBool;
  return is_alike ? nullptr : "mixed dtypes or bools, through the dispatcher";
}

Answer leave_to_torch(const char* reason) {
  note_fallback(reason);
  return std::nullopt;
}

Answer try_aten_einsum(std::string_view equation, at::TensorList operands, at::OptionalIntArrayRef path) {
  if (!is_wanted(operands)) return std::nullopt;
  if (const char* found = obstacle_in_dispatcher(operands)) return leave_to_torch(found);
  if (einsum_has_rival()) return leave_to_torch(kRival);
  // Between its steps, torch widens narrow integers and may then refuse them.
  if (*element_of(operands[0].scalar_type()) < Element::I64)
    return leave_to_torch("narrow integers, through the dispatcher");
  if (!is_plainly_spelled(equation) || (path && (path->empty() || path->size() != 2 * (operands.size() - 1))))
    return std::nullopt;
  Keywords keywords;
  if (path) keywords.order.kind = Order::Steps;
  for (size_t i = 0; path && i < path->size(); i += 2)
    keywords.order.steps.insert(keywords.order.steps.end(), {2, (*path)[i], (*path)[i + 1]});
  const Options options = {.keywords = &keywords, .spelling = spellings::kAtenEinsum};
  return try_einsum(equation, operands, options,
                    [&](at::TensorList given) { return at::native::einsum(equation, given, path); });
}

at::Tensor aten_einsum(std::string_view equation, at::TensorList operands, at::OptionalIntArrayRef path) {
  const Answer result = try_aten_einsum(equation, operands, path);
  return result ? *result : at::native::einsum(equation, operands, path);
}

// Under torch.func our operator saves what an einsum would. Of torch's own two matrices, that is what torch
// saves.
Answer try_as_matrices(const at::Tensor& a, const at::Tensor& b, at::IntArrayRef a_axes,
                       at::IntArrayRef b_axes) {
  const auto maps = [](const auto& layer) { return layer.key() == at::functorch::TransformType::Vmap; };
  // There torch's mm becomes a matmul, which saves copies by rules of its own.
  if (ranges::any_of(at::functorch::getDynamicLayerStack(), maps))
    return leave_to_torch("tensordot with gradients, under vmap");
  at::DimVector shape;
  const auto summed_first = [&](const at::Tensor& operand, at::IntArrayRef axes) {
    at::DimVector order(axes);
    at::maybe_wrap_dims(order, operand.dim());
    int64_t summed = 1, kept = 1;
    for (int64_t axis : order) summed *= operand.size(axis);
    for (int64_t axis = 0; axis < operand.dim(); ++axis) {
      if (ranges::count(order, axis) > 0) continue;
      order.push_back(axis);
      kept *= shape.emplace_back(operand.size(axis));
    }
    return operand.permute(order).reshape({summed, kept});
  };
  int64_t terms = 1;
  for (size_t i = 0; i < a_axes.size(); ++i) {
    if (a.size(a_axes[i]) != b.size(b_axes[i]))
      return leave_to_torch("tensordot that broadcasts, under torch.func");
    terms *= a.size(a_axes[i]);
  }
  // For that, torch makes no matrices.
  if (a.numel() == terms && b.numel() == terms)
    return leave_to_torch("tensordot to one number, under torch.func");
  // Along such an axis torch sums the left operand, and so saves a copy of it.
  const bool sums_left = ranges::any_of(b_axes, [&](int64_t axis) { return b.size(axis) == 1; });
  const at::Tensor left = summed_first(sums_left ? a.clone() : a, a_axes), right = summed_first(b, b_axes);
  const Answer product = try_einsum("ji,jk->ik", {left, right}, {.spelling = spellings::kTorchTensordot},
                                    [](at::TensorList two) { return two[0].t().mm(two[1]); });
  return product ? Answer(product->reshape(shape)) : std::nullopt;
}

// Along an axis that the other operand has only once, torch first sums each on its own.
bool has_one_term(const at::Tensor& a, const at::Tensor& b, at::IntArrayRef a_axes, at::IntArrayRef b_axes) {
  for (size_t i = 0; i < a_axes.size(); ++i) {
    if (a.size(a_axes[i]) != 1 && b.size(b_axes[i]) != 1) return false;
  }
  return true;
}

Answer try_tensordot(const at::Tensor& a, const at::Tensor& b, at::IntArrayRef a_axes, at::IntArrayRef b_axes,
                     const at::Tensor* out) {
  if (!is_wanted({a})) return std::nullopt;
  if (const char* found = obstacle_in_dispatcher({a, b})) return leave_to_torch(found);
  if (has_rival<at::_ops::tensordot, at::_ops::mm, at::_ops::dot>()) return leave_to_torch(kRival);
  // It lowers the mm even where there is no sum.
  if (autocast_is_on(a.device().type())) return leave_to_torch("tensordot under autocast");
  const auto expression =
      tensordot_expression(a.dim(), b.dim(), {a_axes.data(), a_axes.size()}, {b_axes.data(), b_axes.size()});
  if (!expression) return std::nullopt;
  if (has_one_term(a, b, a_axes, b_axes) && (a.is_complex() || (a.is_floating_point() && !a_axes.empty())))
    return leave_to_torch("a sum of one term, which decides the sign of a zero");
  if (is_transformed({a, b}) && (learns_at_any_level(a) || learns_at_any_level(b)))
    return out ? std::nullopt : try_as_matrices(a, b, a_axes, b_axes);
  const auto shared = std::make_shared<const Expression>(*expression);
  const Options options = {.type = element_of(a.scalar_type()),
                           .out = out,
                           .spelling = spellings::kTorchTensordot,
                           .expression = &shared};
  return try_einsum(spell(*expression), {a, b}, options, [&](at::TensorList two) {
    return at::native::tensordot(two[0], two[1], a_axes, b_axes);
  });
}

at::Tensor aten_tensordot(const at::Tensor& a, const at::Tensor& b, at::IntArrayRef a_axes,
                          at::IntArrayRef b_axes) {
  const Answer result = try_tensordot(a, b, a_axes, b_axes, nullptr);
  return result ? *result : at::native::tensordot(a, b, a_axes, b_axes);
}

at::Tensor& aten_tensordot_out(const at::Tensor& a, const at::Tensor& b, at::IntArrayRef a_axes,
                               at::IntArrayRef b_axes, at::Tensor& out) {
  if (!is_wanted({a})) return at::native::tensordot_out(a, b, a_axes, b_axes, out);
  const bool is_simple = !obstacle({a, out}) && out.dtype() == a.dtype() && !out.requires_grad();
  if (is_simple && try_tensordot(a, b, a_axes, b_axes, &out)) return out;
  const Answer result =
      is_simple ? try_tensordot(a, b, a_axes, b_axes, nullptr) : leave_to_torch("an unusual out");
  // torch warns before it resizes an `out` that has elements.
  if (!result || (out.numel() > 0 && out.sizes() != result->sizes()))
    return at::native::tensordot_out(a, b, a_axes, b_axes, out);
  if (out.sizes() != result->sizes()) out.resize_(result->sizes());
  return out.copy_(*result);
}

template <class Operator, auto Ours>
void take(torch::Library& library) {
  take_composite<Operator, Ours>(library);
  take_kernel<Operator, c10::DispatchKey::FuncTorchBatched, Ours>(library);
}

void register_einsums(torch::Library& library) {
  take<at::_ops::einsum, aten_einsum>(library);
  take<at::_ops::tensordot, aten_tensordot>(library);
  take<at::_ops::tensordot_out, aten_tensordot_out>(library);
}

}  // namespace

void override_aten(bool on) { einsums.turn(on); }

}  // namespace fasteinsum
