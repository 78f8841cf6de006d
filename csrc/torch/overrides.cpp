#include "torch/overrides.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/einsum_native.h>
#include <ATen/ops/einsum_ops.h>
#include <ATen/ops/tensordot_native.h>
#include <ATen/ops/tensordot_ops.h>
#include <torch/library.h>

#include "torch/entry.h"
#include "torch/stages.h"

namespace fasteinsum {
namespace {

thread_local bool stands_aside = false;

// Whatever torch might refuse stays with torch, and so does a checkpointed pass, whose recomputation might.
bool can_take(at::TensorList operands) {
  if (stands_aside || operands.empty() || obstacle(operands) || !operands[0].is_cpu()) return false;
  const auto is_like_first = [&](const at::Tensor& operand) {
    return operand.dtype() == operands[0].dtype();
  };
  return std::ranges::all_of(operands, is_like_first) && operands[0].scalar_type() != at::kBool &&
         !(needs_gradient(operands) && at::SavedTensorDefaultHooks::get_hooks());
}

at::Tensor aten_einsum(std::string_view equation, at::TensorList operands, at::OptionalIntArrayRef path) {
  const auto by_torch = [&](at::TensorList given) { return at::native::einsum(equation, given, path); };
  // Between its steps, torch widens narrow integers and may then refuse them.
  if (!can_take(operands) || !is_plainly_spelled(equation) ||
      *element_of(operands[0].scalar_type()) < Element::I64)
    return by_torch(operands);
  Options options;
  if (path) {
    if (path->size() != 2 * (operands.size() - 1) || path->empty()) return by_torch(operands);
    options.order.kind = Order::Steps;
    for (size_t i = 0; i < path->size(); i += 2)
      options.order.steps.insert(options.order.steps.end(), {2, (*path)[i], (*path)[i + 1]});
  }
  try {
    return observed_einsum(equation, operands, options, by_torch);
  } catch (const Mistake&) {
    return by_torch(operands);
  }
}

// Nothing if the axes are not two lists of different ones.
std::optional<Expression> tensordot_expression(const at::Tensor& a, const at::Tensor& b,
                                               at::IntArrayRef a_axes, at::IntArrayRef b_axes) {
  if (a_axes.size() != b_axes.size() || std::max(a.dim(), b.dim()) > 64) return std::nullopt;
  constexpr int kUnset = -1;
  const int sums = a_axes.size(), rank = a.dim() + b.dim() - 2 * sums;
  Expression expression = {{Labels(a.dim(), kUnset), Labels(b.dim(), kUnset)}, rank, rank + sums};
  for (int side = 0, kept = 0; side < 2; ++side) {
    Labels& term = expression.terms[side];
    for (int label = rank; int64_t axis : side == 0 ? a_axes : b_axes) {
      if (axis < 0) axis += term.size();
      if (axis < 0 || axis >= int64_t(term.size()) || std::exchange(term[axis], label++) != kUnset)
        return std::nullopt;
    }
    for (int& label : term) label = label == kUnset ? kept++ : label;
  }
  return rank < 0 ? std::nullopt : std::optional(expression);
}

// An undefined tensor leaves the call to torch. Autocast lowers its mm even where there is no sum.
at::Tensor try_tensordot(const at::Tensor& a, const at::Tensor& b, at::IntArrayRef a_axes,
                         at::IntArrayRef b_axes, const at::Tensor* out) {
  if (!can_take({a, b}) || autocast_is_on(a.device().type())) return {};
  const std::optional<Expression> expression = tensordot_expression(a, b, a_axes, b_axes);
  const auto by_torch = [&](at::TensorList two) {
    return at::native::tensordot(two[0], two[1], a_axes, b_axes);
  };
  try {
    return expression ? observed_einsum(spell(*expression), {a, b},
                                        {.type = element_of(a.scalar_type()), .out = out, .contiguous = true},
                                        by_torch)
                      : at::Tensor();
  } catch (const Mistake&) {
    return {};
  }
}

at::Tensor aten_tensordot(const at::Tensor& a, const at::Tensor& b, at::IntArrayRef a_axes,
                          at::IntArrayRef b_axes) {
  const at::Tensor result = try_tensordot(a, b, a_axes, b_axes, nullptr);
  return result.defined() ? result : at::native::tensordot(a, b, a_axes, b_axes);
}

at::Tensor& aten_tensordot_out(const at::Tensor& a, const at::Tensor& b, at::IntArrayRef a_axes,
                               at::IntArrayRef b_axes, at::Tensor& out) {
  const bool is_simple = !obstacle({a, out}) && out.dtype() == a.dtype() && !out.requires_grad();
  const at::Tensor result = is_simple ? try_tensordot(a, b, a_axes, b_axes, &out) : at::Tensor();
  if (result.is_same(out)) return out;
  // torch warns before it resizes an `out` that has elements.
  if (!result.defined() || (out.numel() > 0 && out.sizes() != result.sizes()))
    return at::native::tensordot_out(a, b, a_axes, b_axes, out);
  if (out.sizes() != result.sizes()) out.resize_(result.sizes());
  return out.copy_(result);
}

// Inference mode skips the autograd keys. A kernel for the CPU key would catch that too, but it makes export
// and compile stop decomposing the operator. Every call passes this key, so any other goes on to its own
// kernel.
template <class Operator, auto Ours, class Signature = typename Operator::schema>
struct BeforeBackend;
template <class Operator, auto Ours, class Result, class... Arguments>
struct BeforeBackend<Operator, Ours, Result(Arguments...)> {
  static Result run(c10::DispatchKeySet keys, Arguments... arguments) {
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    return keys.highestPriorityTypeId() == c10::DispatchKey::CPU ? Ours(arguments...)
                                                                 : Operator::redispatch(keys, arguments...);
  }
};

template <class Operator, auto Ours>
void take(torch::Library& library, const char* name) {
  for (c10::DispatchKey key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::FuncTorchBatched})
    library.impl(name, key, TORCH_FN(Ours));
  using Early = BeforeBackend<Operator, Ours>;
  library.impl(name, c10::DispatchKey::BackendSelect, TORCH_FN(Early::run));
}

}  // namespace

void stand_aside(bool on) { stands_aside = on; }

void override_aten(bool on) {
  static auto* const library =
      new std::optional<torch::Library>;  // not destroyed, as the dispatcher may be gone by then
  if (!on) return library->reset();
  if (*library) return;
  library->emplace(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  take<at::_ops::einsum, aten_einsum>(**library, "einsum");
  take<at::_ops::tensordot, aten_tensordot>(**library, "tensordot");
  take<at::_ops::tensordot_out, aten_tensordot_out>(**library, "tensordot.out");
}

}  // namespace fasteinsum
