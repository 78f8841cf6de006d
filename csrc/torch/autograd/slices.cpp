#include "torch/autograd/stages.h"

#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "engine/pages.h"
#include "torch/compat/saving.h"

namespace fasteinsum {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// One slice: where it starts along each label that is cut.
struct Window {
  std::span<const Cut> cuts;
  Sizes starts = Sizes(cuts.size());

  at::Tensor of(at::Tensor tensor, const Labels& term) const {
    for (size_t i = 0; i < cuts.size(); ++i) {
      for (size_t axis = 0; axis < term.size(); ++axis) {
        if (term[axis] == cuts[i].label && tensor.size(axis) > 1)
          tensor = tensor.slice(axis, starts[i], starts[i] + cuts[i].extent);
      }
    }
    return tensor;
  }

  void move_to(const SliceGrid& grid, int64_t slice) {
    grid.locate(slice, [&](size_t cut, int64_t start) { starts[cut] = start; });
  }
};

// What backward needs of a plan, which may have left the cache by then.
struct SlicedCall : torch::CustomClassHolder {
  SlicedCall(const Plan& plan, Element computed_in)
      : expression(*plan.expression),
        path(plan.path),
        cuts(plan.cuts),
        semiring(plan.semiring),
        type(computed_in) {}

  bool cuts_sum() const {
    return ranges::any_of(cuts, [&](const Cut& cut) { return cut.label >= expression.rank; });
  }

  at::Tensor run_on(Tensors parts, std::optional<Element> asked) const {
    const Keywords keywords = {.semiring = semiring};
    return *einsum(
        spell(expression), parts,
        {.keywords = &keywords, .type = asked, .original_path = path, .leeway = Leeway::EarlySums});
  }

  Expression expression;
  Path path;
  std::vector<Cut> cuts;
  Semiring semiring;
  Element type;
  bool is_uninterrupted = Uninterrupted::is_on();
};

// An operand that lacks a label that is cut gets a part of its gradient from each slice. In 16 bits, a sum of
// many would stall.
at::Tensor empty_gradient(const at::Tensor& operand, const Labels& term, std::span<const Cut> cuts) {
  const auto is_own = [&](const Cut& cut) {
    const size_t axis = ranges::find(term, cut.label) - term.begin();
    return axis < term.size() && operand.size(axis) > 1;
  };
  const bool widens = is_half(*element_of(operand.scalar_type())) && !ranges::all_of(cuts, is_own);
  return at::zeros_like(operand, operand.options().dtype(widens ? at::kFloat : operand.scalar_type()));
}

// How much of a sum in a semiring is owed to one slice of it. A tie goes to the first.
at::Tensor share_of(const at::Tensor& part, const at::Tensor& total, const at::Tensor& is_taken,
                    Semiring semiring) {
  if (semiring == Semiring::Log)
    return part.sub(total).masked_fill(total.eq(-HUGE_VAL), -HUGE_VAL).clamp_max(0).exp();
  const at::Tensor wins = part.eq(total).logical_and_(is_taken.logical_not());
  is_taken.logical_or_(wins);
  return wins;
}

}  // namespace

// Its name shows as the result's grad_fn. The result is there before it, so it only records.
struct SlicedEinsum : torch::autograd::Function<SlicedEinsum> {
  static at::Tensor forward(AutogradContext* context, at::TensorList,
                            const c10::intrusive_ptr<SlicedCall>& call, const at::Tensor* result,
                            variable_list* operands) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    operands->push_back(call->semiring != Semiring::Plain && call->cuts_sum() ? *result : at::Tensor());
    context->save_for_backward(std::move(*operands));
    return *result;
  }

  static variable_list backward(AutogradContext* context, variable_list cotangents) {
    const auto call = c10::static_intrusive_pointer_cast<SlicedCall>(context->saved_data["call"].toCapsule());
    const std::vector<Labels>& terms = call->expression.terms;
    variable_list operands = context->get_saved_variables();
    const at::Tensor total = operands.back(),
                     is_taken = total.defined() ? at::zeros_like(total, at::kBool) : at::Tensor();
    operands.pop_back();
    Sizes sizes;
    bind_sizes(call->expression, TensorOperands(operands), sizes);
    Labels output(call->expression.rank);
    std::iota(output.begin(), output.end(), 0);

    variable_list gradients(operands.size() + 3);
    std::vector<size_t> learners;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!context->needs_input_grad(i)) continue;
      learners.push_back(i);
      gradients[i] = empty_gradient(operands[i], terms[i], call->cuts);
    }
    const Uninterrupted like_forward(call->is_uninterrupted);
    const WithoutSparePages frugal;
    const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
    const bool is_differentiated = c10::GradMode::is_enabled();
    const SliceGrid grid(with_sums_first(call->cuts), sizes);
    Window window = {grid.cuts()};
    for (int64_t slice = 0; slice < grid.count(); ++slice) {
      window.move_to(grid, slice);
      Tensors parts;
      variable_list learning;
      at::Tensor result;
      {
        const c10::AutoGradMode with_graph(true);
        for (size_t i = 0; i < operands.size(); ++i) {
          const at::Tensor part = window.of(operands[i], terms[i]);
          parts.push_back(is_differentiated ? part.alias()
                                            : part.detach().requires_grad_(context->needs_input_grad(i)));
        }
        for (size_t i : learners) learning.push_back(parts[i]);
        result = call->run_on(parts, call->type);
      }
      at::Tensor seed = window.of(cotangents[0], output).to(result.scalar_type());
      if (total.defined())
        seed =
            seed.mul(share_of(result, window.of(total, output), window.of(is_taken, output), call->semiring));
      const variable_list pieces =
          torch::autograd::grad({result}, learning, {seed}, std::nullopt, is_differentiated);
      for (size_t n = 0; n < learners.size(); ++n)
        window.of(gradients[learners[n]], terms[learners[n]]).add_(pieces[n]);
    }
    return gradients;
  }
};

at::Tensor run_in_slices(const Plan& plan, at::TensorList operands, const Spelling& spelling,
                         std::optional<at::ScalarType> lowered) {
  const auto call = c10::make_intrusive<SlicedCall>(plan, plan.type);
  Element type = plan.type;
  if (lowered) {
    // What autocast lowers depends on the steps, so a tiny corner of the problem is asked.
    std::vector<Cut> cuts;
    for (int label = 0; label < plan.expression->label_count; ++label) cuts.push_back({label, 2});
    Tensors corner;
    for (size_t i = 0; i < operands.size(); ++i)
      corner.push_back(Window{cuts}.of(operands[i].detach(), plan.expression->terms[i]));
    type = *element_of(call->run_on(corner, std::nullopt).scalar_type());
  }
  // A 16-bit total would be too coarse to tell each slice's share.
  if (plan.semiring != Semiring::Plain && call->cuts_sum() && is_half(type)) call->type = Element::F32;

  Request request = request_on(operands[0].device());
  request.type = lowered ? type : call->type;
  request.result_order = ResultOrder::Exact;
  request.strides = plan.strides;
  request.may_view = false;
  request.semiring = plan.semiring;
  request.original_path = plan.path;
  request.leeway = Leeway::EarlySums;
  request.cuts = plan.cuts;
  request.spelling.adds_to_zero = !plan.original.ends_in_product;
  const WithoutSparePages frugal;
  at::Tensor result =
      run(*plan_part(tensor_binding(), *plan.expression, TensorOperands(operands), request), operands);
  if (needs_gradient(operands)) {
    // Slices save every operand, where torch might have saved a copy or nothing.
    InlineVector<Saving, 12> saving;
    choose_saving(spelling.stands_in ? plan.original : OriginalSteps(), operands, lowered, saving);
    variable_list saved;
    for (size_t i = 0; i < operands.size(); ++i) saved.push_back(keep(operands[i], saving[i]));
    result = SlicedEinsum::apply(operands, call, &result, &saved);
  }
  return result.to(scalar_type_of(type));
}

}  // namespace fasteinsum
