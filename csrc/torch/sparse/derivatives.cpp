// The derivatives of a sparse call. Each gradient is another one, on the same patterns.
#include "torch/sparse/entry.h"

#include "engine/sparse_program.h"
#include "python/planner.h"
#include "torch/autograd/record.h"
#include "torch/autograd/semirings/operators.h"
#include "torch/autograd/stages.h"
#include "torch/devices/gathers.h"

namespace fasteinsum {
namespace {

// For the operands and then the stages' results, whether they depend on an operand that does.
std::vector<bool> find_learners(std::vector<bool> learns, std::span<const SparseStage> stages) {
  for (const SparseStage& stage : stages)
    learns.push_back(ranges::any_of(stage.operands, [&](int source) -> bool { return learns[source]; }));
  return learns;
}

class SparseBackward {
 public:
  explicit SparseBackward(Backward& backward) : backward_(backward), values_(backward.saved()) {
    const c10::ArrayRef<c10::IValue> facts = backward.facts.toListRef();
    expression_ = SparseExpression::unpacked(facts[0].toIntVector());
    sizes_ = facts[1].toSymIntVector();
    memory_limit_ = facts.back().toInt();
    for (size_t fact = 2; fact + 1 < facts.size(); fact += 2) {
      const std::vector<int64_t> sources = facts[fact + 1].toIntVector();
      stages_.push_back(
          {SparseExpression::unpacked(facts[fact].toIntVector()), {sources.begin(), sources.end()}});
    }
    // A view of a compressed tensor's values cannot be conjugated lazily.
    for (at::Tensor& value : values_)
      value = value.defined() && value.is_complex() ? value.conj_physical() : value;
  }

  void run() {
    const at::Tensor& given = backward_.cotangent;
    const at::Tensor cotangent = given.layout() == at::kStrided ? given : given.to_dense();
    // The saved results of stages have no history of their own.
    const bool is_plain =
        !c10::GradMode::is_enabled() && !obstacle({cotangent}) && !is_transformed({cotangent});
    if ((stages_.size() == 1 || (is_plain && !stages_.empty())) && try_by_stages(cotangent, is_plain)) return;
    const variable_list operands(values_.begin(), values_.begin() + expression_.operand_count());
    for (size_t i = 0; i < expression_.terms.size(); ++i) {
      if (backward_.wants(i))
        backward_.gradients[i] = gradient_of(expression_, i, operands, cotangent, false);
    }
  }

 private:
  // So the gradients share the work that they have in common. False if a step may have left the range, or may
  // have multiplied an infinity or a NaN in a row that no entry picks.
  bool try_by_stages(const at::Tensor& cotangent, bool is_plain) {
    const size_t inputs = expression_.operand_count();
    std::vector<bool> learns(inputs);
    for (size_t i = 0; i < expression_.terms.size(); ++i) learns[i] = backward_.wants(i);
    learns = find_learners(std::move(learns), stages_);
    variable_list gradients(learns.size());
    gradients.back() = cotangent;
    for (size_t stage = stages_.size(); stage-- > 0;) {
      const auto& [step, sources, strides] = stages_[stage];
      const at::Tensor of_result = std::move(gradients[inputs + stage]);
      variable_list operands;
      for (int source : sources) operands.push_back(values_[source]);
      std::vector<int> factors;
      for (size_t i = 0; i < step.terms.size(); ++i) {
        if (learns[sources[i]]) factors.push_back(i);
      }
      const auto is_intermediate = [&](int factor) { return size_t(sources[factor]) >= inputs; };
      const SparseOptions options = {.memory_limit = memory_limit_,
                                     .is_intermediate = ranges::any_of(factors, is_intermediate)};
      const Tensors at_once =
          is_plain ? gradients_in_one_sweep(step, operands, of_result, factors, options) : Tensors();
      for (size_t n = 0; const int factor : factors) {
        at::Tensor& gradient = gradients[sources[factor]];
        gradient = at_once.empty() ? gradient_of(step, factor, operands, of_result, is_intermediate(factor))
                                   : at_once[n++];
        if (!gradient.defined()) return false;
        if (reads_unpicked_rows(step, factor) && !gradient.sum().isfinite().item<bool>()) return false;
      }
    }
    std::copy_n(gradients.begin(), inputs, backward_.gradients.begin());
    return true;
  }

  // As the gradient of df does in the dense step "jd,df->jf", where entries pick j.
  bool reads_unpicked_rows(const SparseExpression& step, int factor) const {
    if (!step.patterns.empty() || step.terms.size() != 2) return false;
    const auto is_picked = [&](int label) {
      return ranges::any_of(expression_.patterns, [&](const Pattern& pattern) {
        return pattern.has(label) && !pattern.leads_with(label);
      });
    };
    return ranges::any_of(step.terms[1 - factor], is_picked);
  }

  at::Tensor gradient_of(const SparseExpression& expression, int factor, variable_list operands,
                         const at::Tensor& cotangent, bool is_intermediate) const {
    operands[factor] = cotangent;
    const SparseExpression of_gradient = gradient_expression(expression, factor);
    at::Tensor gradient = sparse_einsum(of_gradient, operands,
                                        {.memory_limit = memory_limit_, .is_intermediate = is_intermediate});
    if (!gradient.defined() || of_gradient.output == expression.terms[factor]) return gradient;
    c10::SymDimVector shape;
    for (int label : expression.terms[factor]) {
      if (!ranges::count(of_gradient.output, label)) gradient = gradient.unsqueeze(shape.size());
      shape.push_back(sizes_[label]);
    }
    return gradient.expand_symint(shape);
  }

  Backward& backward_;
  variable_list values_;  // the operands, and then the stages' results, as far as they are needed
  SparseExpression expression_;
  std::vector<c10::SymInt> sizes_;  // by label
  std::vector<SparseStage> stages_;
  int64_t memory_limit_;
};

}  // namespace

SparseExpression without_diagonals(SparseExpression expression, Tensors& operands) {
  for (size_t i = 0; i < expression.terms.size(); ++i)
    operands[i] = take_diagonals(operands[i], expression.terms[i]);
  return expression;
}

at::Tensor record_sparse(const SparseExpression& expression, at::TensorList values, const at::Tensor& result,
                         int64_t memory_limit, std::span<const SparseStage> stages) {
  const size_t factors = expression.terms.size();
  const at::TensorList operands = values.slice(0, expression.operand_count());
  variable_list saved = save_if_needed(operands.slice(0, factors), [&](int i) { return operands[i]; });
  saved.resize(values.size());
  std::copy(operands.begin() + factors, operands.end(), saved.begin() + factors);
  std::vector<bool> learns;
  for (const at::Tensor& operand : operands) learns.push_back(operand.requires_grad());
  learns = find_learners(std::move(learns), stages);

  const c10::SymDimVector sizes = label_sizes(expression, operands);
  c10::impl::GenericList facts(c10::AnyType::get());
  facts.push_back(expression.packed());
  facts.push_back(c10::SymIntArrayRef(sizes));
  for (const auto& [step, sources, strides] : stages) {
    facts.push_back(step.packed());
    facts.push_back(Sizes(sources.begin(), sources.end()));
    const auto learners = ranges::count_if(sources, [&](int source) -> bool { return learns[source]; });
    for (int source : sources) {
      if (learners > learns[source]) saved[source] = values[source];
    }
  }
  facts.push_back(memory_limit);
  return record(NodeKind::Sparse, operands, result, std::move(saved), std::move(facts));
}

void sparse_gradients(Backward& backward) {
  with_einsum_errors([&] { SparseBackward(backward).run(); });
}

// Each stage is made of operators that have derivatives of their own.
at::Tensor sparse_einsum_in_semiring(const SparseExpression& expression, at::TensorList operands,
                                     const SparseOptions& options) {
  constexpr int64_t kLikelySize = 256;  // for a symbolic one, since asking would tie the graph to it
  Sizes sizes;
  for (const c10::SymInt& size :
       expression.is_one_step ? c10::SymDimVector() : label_sizes(expression, operands))
    sizes.push_back(size.maybe_as_int().value_or(kLikelySize));
  Tensors values(operands.begin(), operands.end());
  const Semiring semiring = options.semiring;
  const double most_bytes = options.memory_limit == kNoLimit ? INFINITY : options.memory_limit;
  const auto [stages, exposed] = sparse_stages(tensor_binding(), expression, sizes, Avoid::WhereCheap,
                                               most_bytes / operands[0].element_size());
  const double share = most_bytes / stages.size();
  for (const auto& [step, sources, strides] : stages) {
    Tensors own;
    for (int source : sources) own.push_back(values[source]);
    aten::require_room(step, own, share);
    values.push_back(step.patterns.empty() ? contract_in_semiring(renumbered(step.terms, step.output), own,
                                                                  semiring, *element_of(own[0].scalar_type()))
                                           : aten::run_by_gathers(step, own, semiring, share));
  }
  return values.back().contiguous();
}

}  // namespace fasteinsum
