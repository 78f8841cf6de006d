#include "torch/autograd/semirings/operators.h"

#include "torch/autograd/stages.h"
#include "torch/devices/terms.h"

namespace fasteinsum {
namespace {

// A tensor with no repeated label, and no axis of size 1.
struct Labelled {
  at::Tensor tensor;
  Labels labels;

  bool has(int label) const { return ranges::count(labels, label) > 0; }
  int64_t axis_of(int label) const { return ranges::find(labels, label) - labels.begin(); }
  c10::SymInt size_of(int label) const { return has(label) ? tensor.sym_size(axis_of(label)) : 1; }

  // Each group of labels becomes one axis.
  at::Tensor grouped(std::initializer_list<Labels> groups) const {
    at::DimVector order;
    c10::SymDimVector shape;
    for (const Labels& group : groups) {
      shape.push_back(1);
      for (int label : group) {
        order.push_back(axis_of(label));
        shape.back() *= size_of(label);
      }
    }
    return tensor.permute(order).reshape_symint(shape);
  }
};

Labelled labelled(const at::Tensor& operand, Labels term) {
  at::Tensor tensor = take_diagonals(operand, term);
  for (int axis = term.size() - 1; axis >= 0; --axis) {
    if (tensor.sym_size(axis) != 1) continue;
    tensor = tensor.squeeze(axis);
    term.erase(term.begin() + axis);
  }
  return {tensor, term};
}

at::Tensor without_gradient_where_empty(const at::Tensor& result, Semiring semiring) {
  const at::Scalar zero = aten::empty_sum(result.scalar_type(), semiring);
  return result.masked_fill(result.eq(zero), zero);
}

at::Tensor multiply_matrices(const at::Tensor& a, const at::Tensor& b, Semiring semiring, bool has_sum) {
  if (has_sum || !a.is_floating_point()) return semirings::product(a, b, semiring);
  return without_gradient_where_empty(a.add(b), semiring);
}

// Whether the result or a later operand has a label.
struct Kept {
  const Expression& expression;
  size_t first_later;

  bool operator()(int label) const {
    const auto holds = [&](const Labels& term) { return ranges::count(term, label) > 0; };
    return label < expression.rank || ranges::any_of(std::span(expression.terms).subspan(first_later), holds);
  }
};

// Sums over the labels that both have, unless they are kept.
Labelled multiply(const Labelled& left, const Labelled& right, Kept is_kept, Semiring semiring) {
  Labels batch, rows, columns, summed;
  for (int label : left.labels) (!right.has(label) ? rows : is_kept(label) ? batch : summed).push_back(label);
  ranges::copy_if(right.labels, std::back_inserter(columns), [&](int label) { return !left.has(label); });
  const at::Tensor matrices =
      multiply_matrices(left.grouped({batch, rows, summed}), right.grouped({batch, summed, columns}),
                        semiring, !summed.empty());
  Labels labels;
  c10::SymDimVector shape;
  for (const Labels& group : {batch, rows, columns}) {
    for (int label : group) {
      labels.push_back(label);
      shape.push_back((left.has(label) ? left : right).size_of(label));
    }
  }
  return {matrices.reshape_symint(shape), labels};
}

// A sum within one operand is a product with the semiring's one, which is 0.
Labelled summed_alone(const Labelled& own, const Labelled& other, Kept is_kept, Semiring semiring) {
  Labels alone;
  c10::SymDimVector shape;
  for (int label : own.labels) {
    if (is_kept(label) || other.has(label)) continue;
    alone.push_back(label);
    shape.push_back(own.size_of(label));
  }
  if (alone.empty()) return own;
  return multiply(own, {own.tensor.new_zeros({}).expand_symint(shape), alone}, is_kept, semiring);
}

}  // namespace

at::Tensor contract_in_semiring(const Expression& expression, at::TensorList operands, Semiring semiring,
                                Element type) {
  const int rank = expression.rank;
  const at::ScalarType working = scalar_type_of(is_half(type) ? Element::F32 : type);
  const auto operand = [&](size_t i) {
    return labelled(aten::widened(operands[i], working, semiring), expression.terms[i]);
  };
  Labelled result = operand(0);
  if (operands.size() == 1) {
    const Labels before = result.labels;
    result = summed_alone(result, {}, Kept{expression, 1}, semiring);
    if (result.labels == before && result.tensor.is_floating_point())  // a sum of one term
      result.tensor = without_gradient_where_empty(result.tensor, semiring);
  }
  for (size_t next = 1; next < operands.size(); ++next) {
    const Kept is_kept = {expression, next + 1};
    const Labelled left = std::move(result), right = operand(next);
    result = multiply(summed_alone(left, right, is_kept, semiring),
                      summed_alone(right, left, is_kept, semiring), is_kept, semiring);
  }
  Labels order = result.labels;
  ranges::sort(order);
  c10::SymDimVector shape;
  for (int label = 0; label < rank; ++label) shape.push_back(result.size_of(label));
  return result.grouped({order}).reshape_symint(shape).contiguous();
}

}  // namespace fasteinsum
