// The operators fasteinsum::attention and its backward, which autograd, torch.func and the compilers can see.
#include "torch/attention/entry.h"

#include <ATen/OpMathType.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include "torch/autograd/record.h"
#include "torch/binding.h"

namespace fasteinsum {
namespace {

using Number = std::optional<double>;

template <AttentionResults Kernel(const AttentionProblem&)>
AttentionResults as_attention(std::string_view equation, at::TensorList operands, Number scale,
                              int64_t causal, Number fill, bool hidden_rows_are_nan, bool has_backward) {
  return with_einsum_errors([&] {
    if (operands.size() != 3 && operands.size() != 4) throw Mistake("attention takes three or four operands");
    return with_torchs_errors([&] {
      return Kernel({equation, operands, {scale, int(causal), fill, hidden_rows_are_nan, has_backward}});
    });
  });
}

void require_plain(at::TensorList tensors) {
  TORCH_CHECK(ranges::all_of(tensors, is_plain_on_cpu),
              "fasteinsum::attention takes dense tensors on the CPU");
}

AttentionResults attend(const AttentionProblem& problem) {
  require_plain(problem.operands);
  return compute_attention(problem, true);
}

AttentionResults give_attention_shapes(const AttentionProblem& problem) {
  const auto expression = parse(problem.equation, problem.operands);
  c10::SymDimVector shape(expression->rank, 1);
  for (size_t i = 0; i < problem.operands.size(); ++i) {
    for (int64_t axis = 0; int label : expression->terms[i]) {
      const c10::SymInt size = problem.operands[i].sym_size(axis++);
      if (label < expression->rank && size.maybe_as_int() != 1) shape[label] = size;
    }
  }
  const at::Tensor &query = problem.operands[0], output = query.new_empty_symint(shape);
  for (int label = 0; label < expression->rank; ++label) {
    if (role_of(*expression, label) == Role::Feature) shape[label] = 1;
  }
  shape.push_back(2);
  return {output,
          query.new_empty_symint(shape, query.options().dtype(at::toOpMathType(query.scalar_type())))};
}

AttentionResults attend_with_derivatives(const AttentionProblem& given) {
  AttentionProblem problem = given;
  problem.options.has_backward |= needs_gradient(problem.operands);
  auto [output, log_sums] = below_autograd([&] { return call_attention(problem); });
  if (ranges::any_of(problem.operands, has_tangent)) return {unfused_attention(problem), log_sums};
  if (!needs_gradient(problem.operands)) return {output, log_sums};
  variable_list saved = problem.operands.vec();
  saved.insert(saved.end(), {output, log_sums});
  const auto& [scale, causal, fill, hidden_rows_are_nan, has_backward] = problem.options;
  c10::impl::GenericList facts(c10::AnyType::get());
  for (const c10::IValue& fact : std::initializer_list<c10::IValue>{std::string(problem.equation), scale,
                                                                    causal, fill, hidden_rows_are_nan})
    facts.push_back(fact);
  return {record(NodeKind::Attention, problem.operands, output, std::move(saved), facts), log_sums};
}

// The mapped axis becomes the first label of the result.
AttentionResults attend_mapped(const AttentionProblem& problem) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, "attention: a tensor has escaped from inside vmap");
  if (!at::functorch::isBatchedAtLevel(problem.operands, layer->layerId())) return call_attention(problem);
  Expression expression = *parse(problem.equation, problem.operands);
  Labels output = first_labels(expression.rank);
  const int mapped = *output.insert(output.begin(), expression.label_count);
  Tensors unwrapped;
  for (const at::Tensor& operand : problem.operands) {
    auto [tensor, axis] = at::functorch::unwrapTensorAtLevel(operand, layer->layerId());
    Labels& term = expression.terms[unwrapped.size()];
    if (axis) term.insert(term.begin() + *axis, mapped);
    unwrapped.push_back(std::move(tensor));
  }
  expression = renumbered(expression.terms, output);
  AttentionOptions options = problem.options;
  options.causal += options.causal >= 0;
  const auto [result, log_sums] = call_attention({spell(expression), unwrapped, options});
  const auto batched = [&](const at::Tensor& tensor) {
    return at::functorch::makeBatched(tensor, 0, layer->layerId());
  };
  return {batched(result), role_of(expression, 0) == Role::Feature ? log_sums[0] : batched(log_sums)};
}

std::vector<at::Tensor> attend_backward(std::string_view equation, at::TensorList operands,
                                        at::TensorList at_output, Number scale, int64_t causal, Number fill,
                                        bool hidden_rows_are_nan, bool bias_learns) {
  require_plain(operands);
  require_plain(at_output);
  return with_einsum_errors([&] {
    return with_torchs_errors([&] {
      return compute_attention_gradients(
          {equation, operands, {scale, int(causal), fill, hidden_rows_are_nan}}, at_output, bias_learns);
    });
  });
}

std::vector<at::Tensor> give_gradient_shapes(std::string_view, at::TensorList operands, at::TensorList,
                                             Number, int64_t, Number, bool, bool bias_learns) {
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& operand : operands.slice(0, 3 + bias_learns))
    gradients.push_back(at::empty_like(operand));
  return gradients;
}

TORCH_LIBRARY_FRAGMENT(fasteinsum, library) {
  using c10::DispatchKey;
  library.def(
      "attention(str equation, Tensor[] operands, float? scale=None, int causal=-1, float? fill=None, bool "
      "hidden_rows_are_nan=False, bool has_backward=False) -> (Tensor, Tensor)");
  library.impl("attention", DispatchKey::CompositeExplicitAutograd, TORCH_FN(as_attention<attend>));
  library.impl("attention", DispatchKey::Meta, TORCH_FN(as_attention<give_attention_shapes>));
  library.impl("attention", DispatchKey::Autograd, TORCH_FN(as_attention<attend_with_derivatives>));
  library.impl("attention", DispatchKey::FuncTorchBatched, TORCH_FN(as_attention<attend_mapped>));
  library.def(
      "attention_backward(str equation, Tensor[] operands, Tensor[] at_output, float? scale, int causal, "
      "float? fill, bool hidden_rows_are_nan, bool bias_learns) -> Tensor[]");
  library.impl("attention_backward", DispatchKey::CompositeExplicitAutograd, TORCH_FN(attend_backward));
  library.impl("attention_backward", DispatchKey::Meta, TORCH_FN(give_gradient_shapes));
}

template <class Signature>
auto own_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace

AttentionResults call_attention(const AttentionProblem& problem) {
  static const auto handle = own_operator<decltype(as_attention<attend>)>("fasteinsum::attention");
  const auto& [scale, causal, fill, hidden_rows_are_nan, has_backward] = problem.options;
  return handle.call(problem.equation, problem.operands, scale, causal, fill, hidden_rows_are_nan,
                     has_backward);
}

void attention_gradients(Backward& backward) {
  static const auto handle = own_operator<decltype(attend_backward)>("fasteinsum::attention_backward");
  const variable_list saved = backward.saved();
  const c10::ArrayRef<c10::IValue> facts = backward.facts.toListRef();
  const AttentionOptions options = {facts[1].toOptional<double>(), int(facts[2].toInt()),
                                    facts[3].toOptional<double>(), facts[4].toBool()};
  const AttentionProblem problem = {facts[0].toStringView(), at::TensorList(saved).slice(0, saved.size() - 2),
                                    options};
  const at::Tensor& cotangent = backward.cotangent;
  const bool is_watched = c10::GradMode::is_enabled() || is_transformed(saved) ||
                          is_transformed({cotangent}) || cotangent.key_set().has(c10::DispatchKey::Batched);
  const bool bias_learns = problem.operands.size() > 3 && backward.wants(Attention::kBias);
  ranges::copy(is_watched ? unfused_attention_gradients(problem, cotangent) : below_autograd([&] {
                 return handle.call(problem.equation, problem.operands,
                                    {cotangent, saved.end()[-2], saved.back()}, options.scale, options.causal,
                                    options.fill, options.hidden_rows_are_nan, bias_learns);
               }),
               backward.gradients.begin());
}

}  // namespace fasteinsum
