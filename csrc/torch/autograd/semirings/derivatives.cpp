#include "torch/autograd/semirings/operators.h"

#include <ATen/ops/constant_pad_nd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "torch/autograd/node.h"

namespace fasteinsum::semirings {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool has_derivatives(at::TensorList tensors) {
  return needs_gradient(tensors) || ranges::any_of(tensors, has_tangent);
}

void accumulate(at::Tensor& total, const at::Tensor& part) {
  total = total.defined() ? total.add(part) : part;
}

// The terms of a product in log space, each as its share of the result. An empty result has no shares.
Weighing shares_of(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result) {
  const at::Tensor one = left.new_ones({}), shift = result.neg().nan_to_num(NAN, -HUGE_VAL, -HUGE_VAL);
  return {left, right, shift, one.expand_as(left), one.expand_as(right), kResult};
}

// A result is rounded to its last place, so if it is large, its shares do not quite add up to 1. This divides
// by what they do add up to, which has no derivative.
at::Tensor normalised(const at::Tensor& values, Weighing shares) {
  constexpr double kLargestHarmless = 32;
  for (at::Tensor* summand : {&shares.left, &shares.right, &shares.shift}) *summand = summand->detach();
  const at::Tensor& shift = shares.shift;
  const bool may_look = shift.is_cpu() && !obstacle({shift}) && !is_transformed({shift}) && shift.numel() > 0;
  if (may_look && shift.nan_to_num(0, 0, 0).abs_().max().item<double>() <= kLargestHarmless) return values;
  const at::Tensor total = weigh_terms(shares);
  return values.div(total.masked_fill(total.gt(0).logical_not(), 1));
}

// How the sum changes with its weights. Either change may be missing.
at::Tensor push_forward(const Weighing& sum, const at::Tensor& of_left_weights,
                        const at::Tensor& of_right_weights) {
  at::Tensor total;
  for (const auto& [weights, change] : {std::pair(&Weighing::left_weights, of_left_weights),
                                        std::pair(&Weighing::right_weights, of_right_weights)}) {
    if (!change.defined()) continue;
    Weighing changed = sum;
    changed.*weights = change;
    accumulate(total, weigh_terms(changed));
  }
  return total;
}

// A change of an operand scales its terms, as a change of its weights does.
at::Tensor tangent_of_weighing(const Weighing& dual, const at::Tensor& result) {
  const auto primal = [](const at::Tensor& tensor) { return tensor._fw_primal(0); };
  const Weighing sum = {primal(dual.left),         primal(dual.right),         primal(dual.shift),
                        primal(dual.left_weights), primal(dual.right_weights), dual.added_last};
  at::Tensor of_left = dual.left_weights._fw_grad(0), of_right = dual.right_weights._fw_grad(0);
  if (has_tangent(dual.left)) accumulate(of_left, sum.left_weights.mul(dual.left._fw_grad(0)));
  if (has_tangent(dual.right)) accumulate(of_right, sum.right_weights.mul(dual.right._fw_grad(0)));
  at::Tensor total = push_forward(sum, of_left, of_right);
  if (has_tangent(dual.shift)) accumulate(total, result.mul(dual.shift._fw_grad(0)));
  return total;
}

// The axis of the terms in each operand. An empty result's best term lies just past its end.
constexpr int64_t kAxisOfTerms[] = {2, 1};

at::Tensor tangent_of_best(const std::array<at::Tensor, 2>& operands, const at::Tensor& best) {
  at::Tensor total;
  for (Side side : {kLeft, kRight}) {
    if (!has_tangent(operands[side])) continue;
    const at::Tensor padded =
        at::constant_pad_nd(operands[side]._fw_grad(0), {0, side == kLeft, 0, side == kRight});
    accumulate(total, padded.gather(kAxisOfTerms[side], best));
  }
  return total;
}

}  // namespace

// These names show as grad_fn. The result is there before them, so they only record.
struct LogProduct : torch::autograd::Function<LogProduct> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& a, const at::Tensor& b,
                            const at::Tensor* result) {
    context->save_for_backward({a, b, *result});
    return *result;
  }

  static variable_list backward(AutogradContext* context, variable_list cotangents) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &a = saved[0], &b = saved[1];
    // A saved result has no tangent.
    const Weighing shares =
        shares_of(a, b, has_tangent(a) || has_tangent(b) ? product(a, b, Semiring::Log) : saved[2]);
    const at::Tensor cotangent = normalised(cotangents[0], shares);
    const std::array all = {a, b, cotangent};
    if (!needs_gradient(all) && !obstacle(all) && !is_transformed(all)) {
      if (const auto both = try_both_gradients(shares, cotangent)) return {(*both)[0], (*both)[1], {}};
    }
    variable_list gradients(3);
    if (context->needs_input_grad(0)) gradients[0] = weigh_terms(shares.towards_left(cotangent));
    if (context->needs_input_grad(1)) gradients[1] = weigh_terms(shares.towards_right(cotangent));
    return gradients;
  }
};

struct WeighedTerms : torch::autograd::Function<WeighedTerms> {
  static at::Tensor forward(AutogradContext* context, at::TensorList inputs, int64_t last,
                            const at::Tensor* result) {
    context->save_for_backward(inputs.vec());
    context->saved_data["last"] = last;
    return *result;
  }

  static variable_list backward(AutogradContext* context, variable_list cotangents) {
    enum { Left, Right, Shift, LeftWeights, RightWeights };
    const variable_list saved = context->get_saved_variables();
    const Weighing sum = {saved[Left],        saved[Right],        saved[Shift],
                          saved[LeftWeights], saved[RightWeights], Side(context->saved_data["last"].toInt())};
    variable_list gradients(7);
    if (context->needs_input_grad(Left) || context->needs_input_grad(LeftWeights)) {
      gradients[LeftWeights] = weigh_terms(sum.towards_left(cotangents[0]));
      gradients[Left] = gradients[LeftWeights].mul(sum.left_weights);
    }
    if (context->needs_input_grad(Right) || context->needs_input_grad(RightWeights)) {
      gradients[RightWeights] = weigh_terms(sum.towards_right(cotangents[0]));
      gradients[Right] = gradients[RightWeights].mul(sum.right_weights);
    }
    if (context->needs_input_grad(Shift)) gradients[Shift] = cotangents[0].mul(weigh_terms(sum));
    return gradients;
  }
};

// Each result's cotangent goes to the two factors of its best term.
struct BestProduct : torch::autograd::Function<BestProduct> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& left, const at::Tensor&,
                            const at::Tensor* result, const at::Tensor* best) {
    context->save_for_backward({*best});
    context->saved_data["terms"] = left.sym_size(2);
    return *result;
  }

  static variable_list backward(AutogradContext* context, variable_list cotangents) {
    const at::Tensor best = context->get_saved_variables()[0];
    const c10::SymInt terms = context->saved_data["terms"].toSymInt();
    variable_list gradients(4);
    for (Side side : {kLeft, kRight}) {
      if (!context->needs_input_grad(side)) continue;
      const int64_t axis = kAxisOfTerms[side];
      c10::SymDimVector shape(best.sym_sizes());
      shape[axis] = terms + 1;
      gradients[side] = cotangents[0]
                            .new_zeros_symint(shape)
                            .scatter_add(axis, best, cotangents[0])
                            .narrow_symint(axis, 0, terms);
    }
    return gradients;
  }
};

std::tuple<at::Tensor, at::Tensor> best_with_derivatives(const at::Tensor& a, const at::Tensor& b,
                                                         Semiring semiring) {
  at::Tensor computed, best;
  std::tie(computed, best) = below_autograd([&] { return best_terms(a, b, semiring); });
  at::Tensor result = computed;
  if (needs_gradient({a, b})) result = record([&] { return BestProduct::apply(a, b, &computed, &best); });
  if (has_tangent(a) || has_tangent(b)) result._set_fw_grad(tangent_of_best({a, b}, best), 0, false);
  return {result, best};
}

at::Tensor product_with_derivatives(const at::Tensor& a, const at::Tensor& b, Semiring semiring) {
  if (semiring != Semiring::Log && has_derivatives({a, b}))
    return std::get<0>(best_with_derivatives(a, b, semiring));
  const at::Tensor computed = below_autograd([&] { return product(a, b, semiring); });
  at::Tensor result = computed;
  if (needs_gradient({a, b})) result = record([&] { return LogProduct::apply(a, b, &computed); });
  if (has_tangent(a) || has_tangent(b)) {
    const Weighing shares = shares_of(a._fw_primal(0), b._fw_primal(0), result);
    result._set_fw_grad(normalised(push_forward(shares, a._fw_grad(0), b._fw_grad(0)), shares), 0, false);
  }
  return result;
}

at::Tensor weighing_with_derivatives(const Weighing& sum) {
  const std::array tensors = {sum.left, sum.right, sum.shift, sum.left_weights, sum.right_weights};
  const at::TensorList inputs = tensors;
  const at::Tensor computed = below_autograd([&] { return weigh_terms(sum); });
  at::Tensor result = computed;
  if (needs_gradient(inputs))
    result = record([&] { return WeighedTerms::apply(inputs, int64_t(sum.added_last), &computed); });
  if (ranges::any_of(inputs, has_tangent)) result._set_fw_grad(tangent_of_weighing(sum, result), 0, false);
  return result;
}

}  // namespace fasteinsum::semirings
