#include "torch/autograd/semirings/operators.h"

#include <ATen/ops/constant_pad_nd.h>

#include "torch/autograd/record.h"

namespace fasteinsum::semirings {
namespace {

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

std::tuple<at::Tensor, at::Tensor> best_with_derivatives(const at::Tensor& a, const at::Tensor& b,
                                                         Semiring semiring) {
  at::Tensor computed, best;
  std::tie(computed, best) = below_autograd([&] { return best_terms(a, b, semiring); });
  at::Tensor result = computed;
  if (needs_gradient({a, b})) result = record(NodeKind::BestProduct, {a, b}, computed, {best}, a.sym_size(2));
  if (has_tangent(a) || has_tangent(b)) result._set_fw_grad(tangent_of_best({a, b}, best), 0, false);
  return {result, best};
}

at::Tensor product_with_derivatives(const at::Tensor& a, const at::Tensor& b, Semiring semiring) {
  if (semiring != Semiring::Log && has_derivatives({a, b}))
    return std::get<0>(best_with_derivatives(a, b, semiring));
  const at::Tensor computed = below_autograd([&] { return product(a, b, semiring); });
  at::Tensor result = computed;
  if (needs_gradient({a, b})) result = record(NodeKind::LogProduct, {a, b}, computed, {a, b, computed});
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
    result = record(NodeKind::WeighedTerms, inputs, computed, inputs.vec(), int64_t(sum.added_last));
  if (ranges::any_of(inputs, has_tangent)) result._set_fw_grad(tangent_of_weighing(sum, result), 0, false);
  return result;
}

}  // namespace fasteinsum::semirings

namespace fasteinsum {

void log_product_gradients(Backward& backward) {
  const variable_list saved = backward.saved();
  const at::Tensor &a = saved[0], &b = saved[1];
  // A saved result has no tangent.
  const semirings::Weighing shares = semirings::shares_of(
      a, b, has_tangent(a) || has_tangent(b) ? semirings::product(a, b, Semiring::Log) : saved[2]);
  const at::Tensor cotangent = semirings::normalised(backward.cotangent, shares);
  const std::array all = {a, b, cotangent};
  if (!needs_gradient(all) && !obstacle(all) && !is_transformed(all)) {
    if (const auto both = try_both_gradients(shares, cotangent))
      return void(ranges::copy(*both, backward.gradients.begin()));
  }
  if (backward.wants(kLeft)) backward.gradients[kLeft] = weigh_terms(shares.towards_left(cotangent));
  if (backward.wants(kRight)) backward.gradients[kRight] = weigh_terms(shares.towards_right(cotangent));
}

void weighed_terms_gradients(Backward& backward) {
  enum { Left, Right, Shift, LeftWeights, RightWeights };
  const variable_list saved = backward.saved();
  const semirings::Weighing sum = {saved[Left],        saved[Right],        saved[Shift],
                                   saved[LeftWeights], saved[RightWeights], Side(backward.facts.toInt())};
  variable_list& gradients = backward.gradients;
  if (backward.wants(Left) || backward.wants(LeftWeights)) {
    gradients[LeftWeights] = weigh_terms(sum.towards_left(backward.cotangent));
    gradients[Left] = gradients[LeftWeights].mul(sum.left_weights);
  }
  if (backward.wants(Right) || backward.wants(RightWeights)) {
    gradients[RightWeights] = weigh_terms(sum.towards_right(backward.cotangent));
    gradients[Right] = gradients[RightWeights].mul(sum.right_weights);
  }
  if (backward.wants(Shift)) gradients[Shift] = backward.cotangent.mul(weigh_terms(sum));
}

// Each result's cotangent goes to the two factors of its best term.
void best_product_gradients(Backward& backward) {
  const at::Tensor best = backward.saved()[0], &cotangent = backward.cotangent;
  const c10::SymInt terms = backward.facts.toSymInt();
  for (Side side : {kLeft, kRight}) {
    if (!backward.wants(side)) continue;
    const int64_t axis = semirings::kAxisOfTerms[side];
    c10::SymDimVector shape(best.sym_sizes());
    shape[axis] = terms + 1;
    backward.gradients[side] =
        cotangent.new_zeros_symint(shape).scatter_add(axis, best, cotangent).narrow_symint(axis, 0, terms);
  }
}

}  // namespace fasteinsum
