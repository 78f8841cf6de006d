#include "torch/semirings/derivatives.h"

#include <torch/csrc/autograd/custom_function.h>

#include "torch/autograd.h"
#include "torch/semirings/values.h"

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
Weighing shares_of(const at::Tensor& a, const at::Tensor& b, const at::Tensor& result) {
  const at::Tensor one = a.new_ones({});
  return {a, b, result.neg().nan_to_num(NAN, -HUGE_VAL, -HUGE_VAL), one.expand_as(a), one.expand_as(b), 2};
}

// A result is rounded to its last place, so if it is large, its shares do not quite add up to 1. This divides
// by what they do add up to, which has no derivative.
at::Tensor normalised(const at::Tensor& values, const Weighing& shares) {
  constexpr double kLargestHarmless = 32;
  const at::Tensor c = shares.c.detach();
  const bool may_look = c.is_cpu() && !obstacle({c}) && !is_transformed({c}) && c.numel() > 0;
  if (may_look && c.nan_to_num(0, 0, 0).abs_().max().item<double>() <= kLargestHarmless) return values;
  const at::Tensor total =
      weigh_terms({shares.a.detach(), shares.b.detach(), c, shares.u, shares.v, shares.last});
  return values.div(total.masked_fill(total.gt(0).logical_not(), 1));
}

// The same terms, summed over the columns or over the rows, with the cotangent in place of one weight.
at::Tensor pull_back_to_left(const Weighing& sum, const at::Tensor& cotangent) {
  return weigh_terms({sum.c, sum.b.mT(), sum.a, cotangent, sum.v.mT(), sum.last == 1 ? 1 : 2 - sum.last});
}
at::Tensor pull_back_to_right(const Weighing& sum, const at::Tensor& cotangent) {
  return weigh_terms({sum.a.mT(), sum.c, sum.b, sum.u.mT(), cotangent, sum.last == 0 ? 0 : 3 - sum.last});
}

// Either change of a weight may be missing.
at::Tensor push_forward(const Weighing& sum, const at::Tensor& of_u, const at::Tensor& of_v) {
  at::Tensor total;
  if (of_u.defined()) accumulate(total, weigh_terms({sum.a, sum.b, sum.c, of_u, sum.v, sum.last}));
  if (of_v.defined()) accumulate(total, weigh_terms({sum.a, sum.b, sum.c, sum.u, of_v, sum.last}));
  return total;
}

at::Tensor tangent_of_weighing(const Weighing& dual, const at::Tensor& result) {
  const auto primal = [](const at::Tensor& tensor) { return tensor._fw_primal(0); };
  const Weighing sum = {primal(dual.a), primal(dual.b), primal(dual.c),
                        primal(dual.u), primal(dual.v), dual.last};
  at::Tensor of_u = dual.u._fw_grad(0), of_v = dual.v._fw_grad(0);
  if (has_tangent(dual.a)) accumulate(of_u, sum.u.mul(dual.a._fw_grad(0)));
  if (has_tangent(dual.b)) accumulate(of_v, sum.v.mul(dual.b._fw_grad(0)));
  at::Tensor total = push_forward(sum, of_u, of_v);
  if (has_tangent(dual.c)) accumulate(total, result.mul(dual.c._fw_grad(0)));
  return total;
}

// Each result is its first best term, picked again where autograd can see it.
at::Tensor pick_best_terms(const at::Tensor& a, const at::Tensor& b, Semiring semiring) {
  const auto towards_greatest = [&](const at::Tensor& operand) {
    return semiring == Semiring::MaxPlus ? operand.detach() : operand.detach().neg();
  };
  const at::Tensor best = best_terms(towards_greatest(a), towards_greatest(b));
  return without_gradient_where_empty(a.gather(2, best).add(b.gather(1, best)), semiring);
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
    if (context->needs_input_grad(0)) gradients[0] = pull_back_to_left(shares, cotangent);
    if (context->needs_input_grad(1)) gradients[1] = pull_back_to_right(shares, cotangent);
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
    enum { A, B, C, U, V };
    const variable_list saved = context->get_saved_variables();
    const Weighing sum = {saved[A], saved[B], saved[C],
                          saved[U], saved[V], context->saved_data["last"].toInt()};
    variable_list gradients(7);
    if (context->needs_input_grad(A) || context->needs_input_grad(U)) {
      gradients[U] = pull_back_to_left(sum, cotangents[0]);
      gradients[A] = gradients[U].mul(sum.u);
    }
    if (context->needs_input_grad(B) || context->needs_input_grad(V)) {
      gradients[V] = pull_back_to_right(sum, cotangents[0]);
      gradients[B] = gradients[V].mul(sum.v);
    }
    if (context->needs_input_grad(C)) gradients[C] = cotangents[0].mul(weigh_terms(sum));
    return gradients;
  }
};

at::Tensor product_with_derivatives(const at::Tensor& a, const at::Tensor& b, Semiring semiring) {
  if (semiring != Semiring::Log && has_derivatives({a, b}) && a.sym_size(2) != 0)
    return pick_best_terms(a, b, semiring);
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
  const std::array tensors = {sum.a, sum.b, sum.c, sum.u, sum.v};
  const at::TensorList inputs = tensors;
  const at::Tensor computed = below_autograd([&] { return weigh_terms(sum); });
  at::Tensor result = computed;
  if (needs_gradient(inputs))
    result = record([&] { return WeighedTerms::apply(inputs, sum.last, &computed); });
  if (ranges::any_of(inputs, has_tangent)) result._set_fw_grad(tangent_of_weighing(sum, result), 0, false);
  return result;
}

}  // namespace fasteinsum::semirings
