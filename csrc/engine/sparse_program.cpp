#include "engine/sparse_program.h"

#include <cmath>
#include <numeric>

#include "core/program_builder.h"
#include "cpu/groups.h"
#include "cpu/pass_task.h"
#include "engine/host.h"
#include "engine/results.h"

namespace fasteinsum {
namespace {

constexpr int64_t kLeastWidthWhenFull = 32;  // from which the dense kernels are faster (Zen 5)

// For a result without elements.
struct Idle final : Task {
  void run(const Buffer*, const Buffer&, const Context&) const override {}
  void list_kernels(std::vector<std::string>&) const override {}
};

// A value of the program, with its layout.
struct Placed : Layout {
  int number;           // in the program
  int source = number;  // the first one that is the same memory
};

// Arrays of indices have no term.
Layout layout_of(const SparseProblem& problem, size_t index) {
  const std::vector<Labels>& terms = problem.expression.terms;
  const Operand& operand = problem.operands[index];
  return {index < terms.size() ? terms[index] : Labels(),
          {operand.strides.begin(), operand.strides.end()},
          operand.type};
}

// What a dense step does beyond multiplying.
struct DenseOptions {
  RangeCheck check = RangeCheck::None;
  double factor = 1;
  const Sizes* strides = nullptr;  // of the result, unless they are ours to choose
};

// Products by groups need outputs of their own for each entry. If this pass lacks only those, their term.
std::optional<Labels> output_for_groups(Pass pass) {
  if (cpu::find_matrices(pass)) return std::nullopt;
  const Pattern& pattern = pass.pattern;
  Labels own(pattern.labels.begin(), pattern.labels.begin() + pattern.leading);
  ranges::copy_if(pass.result.term, std::back_inserter(own), [&](int label) { return !pattern.has(label); });
  pass.result = {own, {}, pass.result.type};
  return cpu::find_matrices(pass) ? std::optional(own) : std::nullopt;
}

class SparseBuilder {
 public:
  SparseBuilder(const Binding& binding, const SparseProblem& problem)
      : problem_(problem),
        device_(binding.device_for(problem.request)),
        builder_(problem.operands.size(), *device_) {
    for (int i = 0; const Operand& operand : problem.operands) {
      values.push_back({layout_of(problem, i), i, operand.twin < 0 ? i : operand.twin});
      ++i;
    }
  }

  // Adds its result to the values.
  void add_stage(const SparseStage& stage, bool is_checked) {
    const SparseExpression& step = stage.expression;
    std::vector<Placed> factors, indices;
    for (int operand : stage.operands)
      (factors.size() < step.terms.size() ? factors : indices).push_back(values[operand]);
    widen(factors, indices, step);
    const DenseOptions options = {is_checked ? RangeCheck::Both : RangeCheck::None};
    checks_range |= is_checked;
    if (step.patterns.empty())
      values.push_back(add_dense(factors, step.output, factors[0].type, options));
    else if (const int stored = values_to_write_out(step); stored >= 0)
      values.push_back(
          add_dense({written_out(factors[stored], factors[1 - stored], indices, step.patterns[0], is_checked),
                     factors[1 - stored]},
                    step.output, factors[0].type, options));
    else if (const auto own = output_for_groups(factors, step.patterns[0], step.output))
      values.push_back(add_pass({add_pass(factors, indices, step.patterns[0], *own, is_checked)}, indices,
                                step.patterns[0], step.output, is_checked));
    else
      values.push_back(add_pass(factors, indices, step.patterns[0], step.output, is_checked));
    double bytes = bytes_of(values.back().type);
    for (const int64_t size : sizes_of(step.output)) bytes *= size;
    most_bytes_of_stages += bytes;
  }

  // An absent entry adds nothing, where a zero beside an infinity would add a NaN. So then there has to be a
  // second run, which keeps to the entries.
  void require_finite(const Placed& factor) {
    if (is_integer(factor.type)) return;
    add_dense({factor}, {}, working_type(factor.type), {RangeCheck::Finite});
    checks_range = true;
  }

  // Times a power of two, which rounds nothing.
  Placed converted(Placed value, Element type, int bits, const Sizes* strides = nullptr) {
    constexpr int kMostBitsAtOnce = 1000;  // that a double can hold
    Labels output;
    ranges::copy_if(value.term, std::back_inserter(output),
                    [&](int label) { return !ranges::count(output, label); });
    do {
      const int part = std::clamp(bits, -kMostBitsAtOnce, kMostBitsAtOnce);
      value = add_dense({value}, output, type, {.factor = std::ldexp(1, part), .strides = strides});
      bits -= part;
    } while (bits != 0);
    return value;
  }

  std::shared_ptr<Plan> finish(const Placed& result, std::span<const int> more_results = {}) {
    const auto plan = std::make_shared<Plan>();
    plan->sizes = sizes_of(result.term);
    plan->strides = result.strides;
    plan->type = result.type;
    plan->checks_range = checks_range;
    plan->keeps_limit = has_limit();
    plan->program = builder_.finish(more_results);
    return plan;
  }

  std::vector<Placed> values;  // the operands, and then the stages' results
  bool checks_range = false;
  double most_bytes_of_stages = 0;  // their results, and what the passes take as they run

 private:
  bool has_limit() const { return problem_.request.memory_limit != kNoLimit; }

  Sizes sizes_of(const Labels& term) const {
    Sizes sizes;
    for (int label : term) sizes.push_back(problem_.sizes[label]);
    return sizes;
  }

  // Products by groups read 16-bit matrices as they are. Their rows are then rounded to bfloat16, as in a
  // dense call. In float16 that could overflow. A table whose rows are only added up is read as it is too.
  void widen(std::vector<Placed>& factors, const std::vector<Placed>& indices, const SparseExpression& step) {
    if (!step.patterns.empty() && device_->is_addressed()) {
      const Pattern& pattern = step.patterns[0];
      const Labels output = output_for_groups(factors, pattern, step.output).value_or(step.output);
      if (const int matrices = cpu::find_matrices(pass_of(factors, {}, pattern, output, false)).value_or(2);
          matrices < 2) {
        Placed& rows = factors[1 - matrices];
        if (factors[matrices].type == Element::BF16 && rows.type == Element::F32 && !has_repeats(rows.term) &&
            !ranges::count(rows.strides, 0))
          rows = converted(rows, Element::BF16, 0);
        if (rows.type == factors[matrices].type) return;
      }
    }
    const auto widen_all_but = [&](std::optional<int> kept) {
      for (int i = 0; Placed& factor : factors) {
        if (i++ != kept && is_half(factor.type)) factor = converted(factor, Element::F32, 0);
      }
    };
    const std::optional<int> table = find_table(factors, indices, step);
    widen_all_but(table);
    // The others' copies have strides of their own, with which it can be another kind of pass.
    if (table && find_table(factors, indices, step) != table) widen_all_but(std::nullopt);
  }

  std::optional<int> find_table(const std::vector<Placed>& factors, const std::vector<Placed>& indices,
                                const SparseExpression& step) const {
    if (ranges::none_of(factors, is_half, &Placed::type) || step.patterns.empty() ||
        !device_->is_addressed() || values_to_write_out(step) >= 0 ||
        output_for_groups(factors, step.patterns[0], step.output))
      return std::nullopt;
    Pass pass = pass_of(factors, indices, step.patterns[0], step.output, false);
    return cpu::PassTask(pass, host_machine()).table_as_it_lies();
  }

  Pass pass_of(const std::vector<Placed>& factors, const std::vector<Placed>& indices, const Pattern& pattern,
               const Labels& output, bool is_checked) const {
    return {pattern,
            {factors.begin(), factors.end()},
            {indices.begin(), indices.end()},
            {output, {}, working_type(factors[0].type)},
            problem_.sizes,
            problem_.request.semiring,
            !has_limit(),
            is_checked};
  }

  std::optional<Labels> output_for_groups(const std::vector<Placed>& factors, const Pattern& pattern,
                                          const Labels& output) const {
    if (!device_->is_addressed()) return std::nullopt;
    return fasteinsum::output_for_groups(pass_of(factors, {}, pattern, output, false));
  }

  Placed add_pass(const std::vector<Placed>& factors, const std::vector<Placed>& indices,
                  const Pattern& pattern, const Labels& output, bool is_checked) {
    Pass pass = pass_of(factors, indices, pattern, output, is_checked);
    std::vector<int> operands;
    for (const auto* group : {&factors, &indices}) {
      for (const Placed& value : *group) operands.push_back(value.number);
    }
    const Sizes sizes = sizes_of(output);
    if (!problem_.expression.is_one_step) check_result_size(sizes);
    const int64_t elements = std::accumulate(sizes.begin(), sizes.end(), int64_t(1), std::multiplies());
    std::unique_ptr<const Task> task = device_->compile_pass(pass);
    most_bytes_of_stages += cpu::most_bytes_to_run(pass, host_machine());
    return {pass.result, builder_.add(std::move(task), std::move(operands), pass.result.type, elements)};
  }

  Placed add_dense(const std::vector<Placed>& factors, const Labels& output, Element type,
                   const DenseOptions& options) {
    const Sizes result_sizes = sizes_of(output);
    check_result_size(result_sizes);
    Layout result = {output, options.strides ? *options.strides : contiguous_strides(result_sizes), type};
    if (ranges::count(result_sizes, 0)) return {result, builder_.add(std::make_unique<Idle>(), {}, type, 0)};

    std::vector<Labels> terms;
    std::vector<Sizes> shapes;
    std::vector<Operand> operands;
    std::vector<int> numbers;
    shapes.reserve(factors.size());
    for (const Placed& factor : factors) {
      terms.push_back(factor.term);
      operands.push_back({{factor.type}, shapes.emplace_back(sizes_of(factor.term)), factor.strides});
      numbers.push_back(factor.number);
    }
    find_twins(operands, [&](int a, int b) { return factors[a].source == factors[b].source; });
    const Expression expression = renumbered(std::move(terms), output);
    Sizes sizes;
    bind_sizes(expression, operands, sizes);
    const bool is_empty_sum = ranges::count(sizes, 0) > 0;
    const TreeOptions types = {type, promoted(type, factors[0].type), problem_.request.semiring};
    Tree tree = grow_tree(expression, operands, sizes, left_to_right(factors.size()), types, result.strides);
    for (int node : tree.order()) {
      if (!is_empty_sum) tree.nodes[node].check = options.check;
      if (node != tree.root) tree.lay_out_densely(node);
    }
    tree.nodes[tree.root].repeats.count *= options.factor;
    tree.nodes[tree.root].fixed = options.strides || is_empty_sum;
    if (!has_limit()) device_->arrange(tree);  // which may add copies
    for (const Axis& axis : tree.nodes[tree.root].axes) result.strides[axis.label] = axis.stride;
    return {result, builder_.add_tree(tree, numbers)};
  }

  // If a pass multiplies a nearly full operand with a wide one, the factor that holds its values. Else -1.
  int values_to_write_out(const SparseExpression& step) const {
    const Pattern& pattern = step.patterns[0];
    const int stored = ranges::find(step.terms, Labels{pattern.entry}) - step.terms.begin();
    if (!ranges::count(problem_.nearly_full, pattern.entry) || problem_.request.semiring != Semiring::Plain ||
        step.terms.size() != 2 || stored == 2 || ranges::count(step.output, pattern.entry) ||
        ranges::count(step.terms[1 - stored], pattern.entry))
      return -1;
    double width = 1;
    for (int label : step.terms[1 - stored])
      width *= ranges::count(pattern.labels, label) ? 1 : problem_.sizes[label];
    return width >= kLeastWidthWhenFull ? stored : -1;
  }

  Placed written_out(const Placed& stored, const Placed& other, const std::vector<Placed>& indices,
                     const Pattern& pattern, bool is_checked) {
    require_finite(other);
    Labels whole = pattern.labels;
    ranges::sort(whole);
    return add_pass({stored}, indices, pattern, whole, is_checked);
  }

  const SparseProblem& problem_;
  const std::unique_ptr<const Device> device_;
  ProgramBuilder builder_;
};

// Whether a stage could leave the range where the dense call does not. A last product of two factors is as
// safe in our order as in any, unless a dense step sums one early, beside one that is expanded.
bool needs_check(const SparseProblem& problem, const SparseStage& stage, bool is_last) {
  if (is_integer(problem.operands[0].type) || problem.request.semiring != Semiring::Plain) return false;
  const auto has_expanded_axis = [&](int operand) {
    return operand < std::ssize(problem.operands) && ranges::count(problem.operands[operand].strides, 0) > 0;
  };
  return !is_last || problem.request.is_intermediate || stage.expression.terms.size() > 2 ||
         (stage.expression.patterns.empty() && ranges::any_of(stage.operands, has_expanded_axis));
}

// Each gradient is listed as a stage. The plan has no program unless one sweep gains on a pass for each.
SharedPlan plan_gradients(const Binding& binding, const SparseProblem& problem) {
  const auto& [expression, operands, request, sizes, nearly_full] = problem;
  const std::unique_ptr<const Device> device = binding.device_for(request);
  const auto plan = std::make_shared<Plan>();
  const Element type = operands[0].type;
  const size_t factors = expression.terms.size();
  if (!device->is_addressed() || !nearly_full.empty() || (type != Element::F32 && type != Element::F64) ||
      ranges::count(operands.first(factors), type, &Operand::type) < int64_t(factors))
    return plan;
  Pass pass = {expression.patterns[0], {}, {}, {{}, {}, type}, sizes};
  for (size_t i = 0; i < operands.size(); ++i)
    (i < factors ? pass.factors : pass.indices).push_back(layout_of(problem, i));
  Pass forward = pass;
  forward.result = forward.factors.back();
  forward.factors.pop_back();
  if (output_for_groups(forward) || cpu::find_matrices(forward)) return plan;

  pass.gradients.assign(pass.factors.begin(), pass.factors.begin() + request.gradients);
  pass.is_checked = request.is_intermediate || forward.factors.size() > 2;
  std::unique_ptr<const Task> task = device->compile_pass(pass);
  if (std::isinf(task->cycles)) return plan;
  plan->type = type;
  plan->checks_range = pass.is_checked;
  plan->program.emplace(std::move(task), operands.size() + request.gradients - 1, true);
  for (const Layout& gradient : pass.gradients)
    plan->sparse_stages.push_back({{{}, gradient.term, {}}, {}, gradient.strides});
  return plan;
}

SparseStages stages_within_limit(const Binding& binding, const SparseProblem& problem, Avoid avoid) {
  const int64_t limit = problem.request.memory_limit;
  const double most_elements =
      limit == kNoLimit ? INFINITY : limit / bytes_of(working_type(problem.operands[0].type));
  return sparse_stages(binding, problem.expression, problem.sizes, avoid, most_elements);
}

// With the most bytes that it can take.
std::pair<SharedPlan, double> plan_stages(const Binding& binding, const SparseProblem& problem) {
  const bool is_plain = problem.request.semiring == Semiring::Plain;  // the others have no second run
  auto [stages, exposed] = stages_within_limit(binding, problem, is_plain ? Avoid::None : Avoid::WhereCheap);
  SparseBuilder builder(binding, problem);
  for (const int factor : exposed) {
    if (is_plain) builder.require_finite(builder.values[factor]);
  }
  std::vector<int> more_results;
  for (SparseStage& stage : stages) {
    const bool is_last = &stage == &stages.back();
    builder.add_stage(stage, needs_check(problem, stage, is_last));
    stage.strides = builder.values.back().strides;
    if (problem.request.in_stages && !is_last) more_results.push_back(builder.values.back().number);
  }
  const std::shared_ptr<Plan> plan = builder.finish(builder.values.back(), more_results);
  plan->sparse_stages = std::move(stages);
  return {plan, plan->program->footprint().total() + builder.most_bytes_of_stages};
}

}  // namespace

SparseStages sparse_stages(const Binding& binding, const SparseExpression& expression, const Sizes& sizes,
                           Avoid avoid, double most_elements) {
  std::vector<int> operands(expression.operand_count());
  std::iota(operands.begin(), operands.end(), 0);
  if (expression.is_one_step) return {{{expression, operands}}, {}};

  const int factors = expression.terms.size(), arrays = operands.size() - factors;
  std::vector<SparseStage> stages;
  const SparseOrder order = binding.order_steps(expression, sizes, most_elements, avoid);
  for (const OrderedStep& step : order.steps) {
    SparseStage stage = {{{}, step.output, {}, true}, {}};
    for (int input : step.inputs) {
      stage.expression.terms.push_back(input < factors ? expression.terms[input]
                                                       : stages[input - factors].expression.output);
      stage.operands.push_back(input < factors ? input : input + arrays);
    }
    for (int index = 0, array = factors; const Pattern& pattern : expression.patterns) {
      const int first = std::exchange(array, array + pattern.arrays());
      if (!ranges::count(step.patterns, index++)) continue;
      if (stage.expression.patterns.empty()) {
        stage.expression.patterns = {pattern};
      } else {
        Pattern& joint = stage.expression.patterns[0];
        joint.labels.insert(joint.labels.end(), pattern.labels.begin() + pattern.leading,
                            pattern.labels.end());
        joint.sizes.insert(joint.sizes.end(), pattern.sizes.begin() + pattern.leading, pattern.sizes.end());
      }
      stage.operands.insert(stage.operands.end(), operands.begin() + first, operands.begin() + array);
    }
    stages.push_back(std::move(stage));
  }
  return {std::move(stages), order.exposed};
}

SharedPlan plan_sparse(const Binding& binding, const SparseProblem& problem) {
  if (problem.request.gradients > 0) return plan_gradients(binding, problem);
  if (const int64_t limit = problem.request.memory_limit;
      limit != kNoLimit && binding.device_for(problem.request)->is_addressed()) {
    // A limit costs no speed where the worst case fits twice, since backward holds as much again.
    Request unlimited = problem.request;
    unlimited.memory_limit = kNoLimit;
    const auto [plan, most_bytes] =
        plan_stages(binding, {problem.expression, problem.operands, unlimited, problem.sizes, {}});
    if (2 * most_bytes <= limit) return plan;
  }
  return plan_stages(binding, problem).first;
}

SharedPlan plan_in_double(const Binding& binding, const SparseProblem& problem, const Plan& first,
                          std::span<const int> shifts, bool are_factors_finite) {
  const std::vector<SparseStage> stages =
      are_factors_finite ? first.sparse_stages : stages_within_limit(binding, problem, Avoid::All).stages;
  const auto plan_with = [&](bool converts_factors) {
    SparseBuilder builder(binding, problem);
    int bits = 0;
    for (const SparseStage& stage : stages) {
      for (const int i : stage.operands) {
        if (!converts_factors || i >= std::ssize(shifts)) continue;
        builder.values[i] =
            builder.converted(builder.values[i], promoted(first.type, Element::F64), shifts[i]);
        bits += shifts[i];
      }
      builder.add_stage(stage, false);
    }
    return builder.finish(builder.converted(builder.values.back(), first.type, -bits, &first.strides));
  };
  SharedPlan plan = plan_with(true);
  // An infinity or a NaN among the factors needs the other order, and not the precision.
  if (!are_factors_finite && plan->program->arena_bytes() > problem.request.memory_limit)
    plan = plan_with(false);
  if (const int64_t bytes = plan->program->arena_bytes(); bytes > problem.request.memory_limit) {
    throw Mistake("memory_limit is too low: these operands need a second run, which takes " +
                  std::to_string(bytes - problem.request.memory_limit) +
                  " bytes more than the limit leaves for it");
  }
  return plan;
}

}  // namespace fasteinsum
