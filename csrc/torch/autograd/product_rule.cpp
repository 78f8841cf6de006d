#include "torch/autograd/product_rule.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/real.h>

#include "engine/run.h"
#include "torch/autograd/operator.h"

namespace fasteinsum {
namespace {

// One axis of an operand, as backward needs to know it.
struct AxisRecord {
  int64_t label;
  // The gradient is constant along an axis that was summed alone, and summed along one that was broadcast.
  // Along the others it varies, and only they are a contraction's business.
  int64_t varies;
  // Under a compiler these may be symbolic, and are then -1 and 0.
  int64_t size, stride;
};

struct OperandRecord {
  bool is_complex;
  c10::SmallVector<AxisRecord, 6> axes;
};

bool gradient_varies(const Expression& expression, at::TensorList operands, size_t index, size_t axis,
                     const at::Tensor& result) {
  const int label = expression.terms[index][axis];
  const c10::SymInt size = operands[index].sym_size(axis);
  if (label < expression.rank) return size == result.sym_size(label);
  int alike = 0, unlike = 0;
  for (size_t other = 0; other < operands.size(); ++other) {
    const Labels& term = expression.terms[other];
    const auto found = ranges::find(term, label);
    if (other != index && found != term.end())
      ++(size == operands[other].sym_size(found - term.begin()) ? alike : unlike);
  }
  return alike > 0 && (unlike == 0 || size != 1);
}

// What backward needs of a stage, beside the tensors that it saves. It travels as a list of integers.
struct StageRecord {
  Expression expression;
  Path path;
  Leeway leeway;
  bool is_traced, is_uninterrupted;
  c10::SmallVector<OperandRecord, 2> operands;

  static std::vector<int64_t> packed(const Expression& expression, const Request& request, bool is_traced,
                                     at::TensorList operands, const at::Tensor& result) {
    std::vector<int64_t> words;
    words.reserve(48);
    words = {expression.rank,        int64_t(request.leeway),           is_traced,
             Uninterrupted::is_on(), std::ssize(request.original_path), std::ssize(operands)};
    for (const auto& [left, right] : request.original_path) words.insert(words.end(), {left, right});
    for (size_t i = 0; i < operands.size(); ++i) {
      words.insert(words.end(), {operands[i].is_complex(), operands[i].dim()});
      for (int64_t axis = 0; axis < operands[i].dim(); ++axis) {
        const bool varies = gradient_varies(expression, operands, i, axis, result);
        const c10::SymInt size = operands[i].sym_size(axis);
        words.insert(words.end(),
                     {expression.terms[i][axis], varies,
                      varies ? size.maybe_as_int().value_or(-1) : size.guard_int(__FILE__, __LINE__),
                      operands[i].sym_stride(axis).maybe_as_int().value_or(0)});
      }
    }
    return words;
  }

  explicit StageRecord(const std::vector<int64_t>& words) {
    auto next = [word = words.begin()]() mutable { return *word++; };
    expression.rank = next();
    leeway = Leeway(next());
    is_traced = next();
    is_uninterrupted = next();
    path.resize(next());
    operands.resize(next());
    for (auto& pair : path) pair = {int(next()), int(next())};
    for (OperandRecord& operand : operands) {
      operand.is_complex = next();
      operand.axes.resize(next());
      Labels& term = expression.terms.emplace_back();
      term.reserve(operand.axes.size());
      for (AxisRecord& axis : operand.axes) {
        axis = {.label = next(), .varies = next(), .size = next(), .stride = next()};
        term.push_back(axis.label);
      }
    }
  }
};

// A derivative's operands can be anything, such as a subclass, and it can run under a mode. If a compiler has
// traced our operator, it is to see that again, but it fuses steps without a sum better than we can.
at::Tensor contract_any(const Expression& expression, at::TensorList operands, const Request& request,
                        bool is_traced) {
  if (!obstacle(operands)) return contract(expression, operands, request);
  if (is_traced && expression.label_count > expression.rank)
    return call_operator(spell(expression), operands, 0, request.original_path);
  TORCH_CHECK(expression.label_count <= kLetters,
              "einsum: under a mode or with a subclass, a derivative takes at most 52 labels a step");
  at::ScalarType type = operands[0].scalar_type();
  for (const at::Tensor& operand : operands) type = c10::promoteTypes(type, operand.scalar_type());
  Tensors promoted;
  for (const at::Tensor& operand : operands) promoted.push_back(operand.resolve_neg().to(type));
  note_fallback("a derivative under a mode, or with a subclass");
  // The vmap behind is_grads_batched has no rule for einsum itself.
  return torchs_einsum(spell(expression), promoted, request.original_path);
}

// With only the axes along which it varies.
at::Tensor varying_gradient(const StageRecord& stage, int index, const variable_list& saved,
                            const at::Tensor& cotangent) {
  Labels labels;
  at::DimVector sizes, strides;
  for (const AxisRecord& axis : stage.operands[index].axes) {
    if (!axis.varies) continue;
    labels.push_back(axis.label);
    sizes.push_back(axis.size);
    strides.push_back(axis.stride);
  }
  if (stage.operands.size() == 1)
    return ranges::is_sorted(labels) ? cotangent
                                     : cotangent.permute(at::DimVector(labels.begin(), labels.end()));

  Tensors factors = {cotangent};
  for (int other = 0; other < std::ssize(saved); ++other) {
    if (other != index) factors.push_back(saved[other].is_complex() ? saved[other].conj() : saved[other]);
  }
  // A gradient that lies like its operand is accumulated without a copy.
  const Sizes dense = stage.is_traced ? Sizes() : at::infer_dense_strides(sizes, strides);
  const Path path = stage.path.empty() ? Path() : gradient_path(stage.path, index);
  Request request = request_on(factors.back().device());
  request.result_order = ResultOrder::Preferred;
  request.strides = dense;
  request.original_path = path;
  request.leeway = stage.leeway;
  return contract_any(gradient_expression(stage.expression, index, labels), factors, request,
                      stage.is_traced);
}

at::Tensor gradient_of(const StageRecord& stage, int index, const variable_list& saved,
                       const at::Tensor& cotangent) {
  const OperandRecord& operand = stage.operands[index];
  at::Tensor gradient = varying_gradient(stage, index, saved, cotangent);
  if (gradient.is_complex() && !operand.is_complex) gradient = at::real(gradient);
  if (ranges::all_of(operand.axes, &AxisRecord::varies)) return gradient;
  at::DimVector sizes;
  for (const AxisRecord& axis : operand.axes) {
    if (!axis.varies) gradient = gradient.unsqueeze(sizes.size());
    sizes.push_back(axis.varies ? -1 : axis.size);
  }
  return gradient.expand(sizes);
}

}  // namespace

at::Tensor record_product(const Expression& expression, at::TensorList operands, const Request& request,
                          const at::Tensor& result, variable_list saved, bool is_traced) {
  return record(NodeKind::Product, operands, result, std::move(saved),
                StageRecord::packed(expression, request, is_traced, operands, result));
}

void product_gradients(Backward& backward) {
  const StageRecord stage(backward.facts.toIntVector());
  const Uninterrupted like_forward(stage.is_uninterrupted);
  poll_signals();
  const variable_list saved = stage.operands.size() > 1 ? backward.saved() : variable_list();
  for (size_t i = 0; i < stage.operands.size(); ++i) {
    if (backward.wants(i)) backward.gradients[i] = gradient_of(stage, i, saved, backward.cotangent);
  }
}

at::Tensor tangent_of(const Expression& expression, at::TensorList operands, const Request& request) {
  return tangent_of_product(operands, [&](at::TensorList factors, size_t changed) {
    at::Tensor part = contract_any(expression, factors, request, false);
    // It may be one of torch's zero tensors, which cannot be changed.
    if (obstacle(factors)) part = part.clone();
    // torch also multiplies by another operand's tangent of zeros, so its tangent has a gradient for this
    // one.
    if (ranges::all_of(operands, has_tangent) || !learns_at_any_level(operands[changed])) return part;
    return part.add(operands[changed]._fw_primal(0).unsqueeze(0).narrow(0, 0, 0).sum());
  });
}

}  // namespace fasteinsum
