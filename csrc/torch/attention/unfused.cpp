// Here every tensor has one axis for each label, so they all broadcast against each other.
#include "torch/attention/entry.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/einsum_native.h>
#include <ATen/ops/where.h>

#include "torch/binding.h"

namespace fasteinsum {
namespace {

// The axes of a term, and then one for each label that it lacks.
at::DimVector labels_after(const Labels& term, int label_count) {
  at::DimVector labels(term.begin(), term.end());
  for (int label = 0; label < label_count; ++label) {
    if (!ranges::count(term, label)) labels.push_back(label);
  }
  return labels;
}

class Unfused {
 public:
  explicit Unfused(const AttentionProblem& problem)
      : problem_(problem), expression_(parse(problem.equation, problem.operands)) {
    const TensorOperands described(problem.operands);
    sizes_ = sizes_of_attention(*expression_, described);
    scale_ = *Attention(*expression_, sizes_, described[0].type, problem.options).options.scale;
    working_ = scalar_type_of(accumulator_of(described[0].type));
    for (const at::Tensor& operand : problem.operands)
      operands_.push_back(with_all_labels(operand.dtype() == at::kBool ? operand : operand.to(working_),
                                          expression_->terms[operands_.size()], sizes_.size()));
    weights_ = softmax(scores());
  }

  at::Tensor output() const {
    const at::Tensor all = contract(weights_, operands_[Attention::kValue], Role::Key);
    return all.reshape(at::IntArrayRef(sizes_).slice(0, expression_->rank))
        .to(problem_.operands[0].dtype())
        .contiguous();
  }

  std::vector<at::Tensor> gradients(const at::Tensor& given) const {
    const at::Tensor cotangent =
        with_all_labels(given.to(working_), first_labels(expression_->rank), sizes_.size());
    const at::Tensor of_weights = contract(cotangent, operands_[Attention::kValue], Role::Feature);
    at::Tensor slopes = weights_ * (of_weights - (of_weights * weights_).sum(axes_of(Role::Key), true));
    if (fills()) slopes = slopes.where(operands_.back(), 0);
    std::vector<at::Tensor> found = {contract(slopes, operands_[Attention::kKey], Role::Key) * scale_,
                                     contract(slopes, operands_[Attention::kQuery], Role::Query) * scale_,
                                     contract(weights_, cotangent, Role::Query)};
    if (problem_.operands.size() > 3 && !has_mask()) found.push_back(slopes);
    for (size_t i = 0; i < found.size(); ++i)
      found[i] = summed_to_operand(found[i], problem_.operands[i], expression_->terms[i])
                     .to(problem_.operands[i].dtype());
    return found;
  }

 private:
  bool has_mask() const { return operands_.back().dtype() == at::kBool; }
  bool fills() const { return has_mask() && problem_.options.fill; }

  at::DimVector axes_of(Role role) const {
    at::DimVector axes;
    for (int label = 0; label < std::ssize(sizes_); ++label) {
      if (role_of(*expression_, label) == role) axes.push_back(label);
    }
    return axes;
  }

  at::Tensor contract(const at::Tensor& a, const at::Tensor& b, Role summed) const {
    const at::DimVector axes = axes_of(summed);
    const Labels all = first_labels(sizes_.size());
    Labels kept = all;
    std::erase_if(kept, [&](int label) { return ranges::count(axes, label) > 0; });
    return with_all_labels(at::native::einsum(spell(renumbered({all, all}, kept)), {a, b}), kept, all.size());
  }

  at::Tensor positions(int label) const {
    return with_all_labels(at::arange(sizes_[label], operands_[0].options().dtype(at::kLong)), {label},
                           sizes_.size());
  }

  at::Tensor scores() const {
    at::Tensor scores =
        contract(operands_[Attention::kQuery], operands_[Attention::kKey], Role::Dot) * scale_;
    if (has_mask())
      scores = fills() ? scores.where(operands_.back(), *problem_.options.fill)
                       : scores + at::where(operands_.back(), 0.0, -INFINITY).to(working_);
    else if (operands_.size() > 3)
      scores = scores + operands_.back();
    if (const int causal = problem_.options.causal; causal >= 0)
      scores = scores.where(positions(axes_of(Role::Key)[0]) <= positions(causal), -INFINITY);
    at::DimVector shape(scores.sizes());
    for (int64_t axis : axes_of(Role::Key)) shape[axis] = sizes_[axis];
    return scores.expand(shape);
  }

  at::Tensor softmax(const at::Tensor& scores) const {
    if (scores.numel() == 0) return scores;
    const at::Tensor greatest = scores.detach().amax(axes_of(Role::Key), true),
                     is_hidden = greatest.isneginf();
    const at::Tensor weights = (scores - greatest.masked_fill(is_hidden, 0)).exp(),
                     sums = weights.sum(axes_of(Role::Key), true);
    return weights / (problem_.options.hidden_rows_are_nan ? sums : sums.masked_fill(is_hidden, 1));
  }

  const AttentionProblem& problem_;
  std::shared_ptr<const Expression> expression_;
  Sizes sizes_;
  double scale_;
  at::ScalarType working_;
  Tensors operands_;
  at::Tensor weights_;
};

}  // namespace

at::Tensor with_all_labels(const at::Tensor& tensor, const Labels& term, int label_count) {
  at::DimVector shape(tensor.sizes()), axes(label_count);
  shape.resize(label_count, 1);
  for (int64_t axis = 0; int64_t label : labels_after(term, label_count)) axes[label] = axis++;
  return tensor.view(shape).permute(axes);
}

at::Tensor summed_to_operand(const at::Tensor& gradient, const at::Tensor& operand, const Labels& term) {
  at::DimVector shape(operand.sizes());
  shape.resize(gradient.dim(), 1);
  const at::Tensor in_order = gradient.permute(labels_after(term, gradient.dim()));
  return in_order.expand(at::infer_size(in_order.sizes(), shape)).sum_to_size(shape).reshape(operand.sizes());
}

at::Tensor unfused_attention(const AttentionProblem& problem) { return Unfused(problem).output(); }

std::vector<at::Tensor> unfused_attention_gradients(const AttentionProblem& problem,
                                                    const at::Tensor& cotangent) {
  return Unfused(problem).gradients(cotangent);
}

}  // namespace fasteinsum
