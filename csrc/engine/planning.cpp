#include "engine/planning.h"

#include "engine/advice.h"
#include "engine/caches.h"
#include "engine/memory.h"
#include "engine/notes.h"

namespace fasteinsum {
namespace {

// A parsed call, whose operands agree on their sizes.
struct Problem {
  const Binding& binding;
  std::shared_ptr<const Expression> expression;
  std::span<const Operand> operands;
  Sizes sizes = {};  // by label
};

void check_result_size(const Sizes& sizes) {
  double elements = 1;
  for (int64_t size : sizes) elements *= std::max<int64_t>(size, 1);
  if (elements > 0x1p58) throw OutOfMemory("einsum: cannot allocate a result of more than 2^58 elements");
}

// Those of an `out` of the wrong shape do not, which its owner learns from the plan.
bool strides_fit(std::span<const int64_t> strides, const Sizes& sizes) {
  return ranges::equal(strides, sizes, [](int64_t stride, int64_t size) { return stride != 0 || size <= 1; });
}

Sizes column_strides(const Sizes& sizes) {
  const Sizes reversed = contiguous_strides(Sizes(sizes.rbegin(), sizes.rend()));
  return Sizes(reversed.rbegin(), reversed.rend());
}

Sizes result_strides(const Problem& problem, const Plan& plan, const Request& request) {
  switch (request.result_order) {
    case ResultOrder::Usual:
      return problem.binding.usual_strides(plan, problem.operands, problem.sizes, request);
    case ResultOrder::Rows: return contiguous_strides(plan.sizes);
    case ResultOrder::Columns: return column_strides(plan.sizes);
    default:
      if (!strides_fit(request.strides, plan.sizes)) return contiguous_strides(plan.sizes);
      return Sizes(request.strides.begin(), request.strides.end());
  }
}

std::shared_ptr<Plan> plan_along(const Problem& problem, const Path& path, const Request& request,
                                 std::vector<PlanRow>* rows = nullptr) {
  const Element type = request.type.value_or(common_type(problem.operands));
  auto plan = std::make_shared<Plan>(
      Plan{.expression = problem.expression,
           .path = path,
           .sizes = {problem.sizes.begin(), problem.sizes.begin() + problem.expression->rank},
           .strides = {},
           .type = type,
           .working_type = request.semiring != Semiring::Plain && is_half(type)
                               ? Element::F32
                               : problem.binding.working_type(type),
           .semiring = request.semiring,
           .scaled = request.scaled});
  if (request.may_view && problem.expression->only_reorders() && type == problem.operands[0].type)
    return plan;
  check_result_size(plan->sizes);
  plan->strides = result_strides(problem, *plan, request);
  if (request.in_stages) {
    plan->split_into_stages(problem.operands);
  } else {
    const bool strides_are_fixed = request.result_order != ResultOrder::Preferred;
    plan->compile(problem.operands, problem.sizes, *problem.binding.device_for(request), strides_are_fixed,
                  rows);
  }
  return plan;
}

std::shared_ptr<Plan> plan_along_cheapest(const Problem& problem, const std::vector<Path>& paths,
                                          const Request& request, std::vector<PlanRow>* rows) {
  if (paths.size() == 1) return plan_along(problem, paths[0], request, rows);
  Request whole = request;
  whole.in_stages = false;  // only a program has a price
  std::shared_ptr<Plan> best;
  for (const Path& path : paths) {
    std::shared_ptr<Plan> plan = plan_along(problem, path, whole);
    if (!best || plan->program->cycles() < best->program->cycles()) best = std::move(plan);
  }
  return request.in_stages || rows ? plan_along(problem, best->path, request, rows) : best;
}

// Backward needs all the intermediates, and their gradients. Slices would not help, since they cost a second
// pass.
bool is_hungrier_than_original(const Problem& problem, const Plan& staged) {
  const auto bytes = [&](const Path& path) {
    return intermediate_bytes(staged, problem.operands, problem.sizes, path);
  };
  return 2 * (bytes(staged.path) - bytes(staged.original.path)) > kUnaskedBytes;
}

SharedPlan make_plan(const Binding& binding, std::string_view equation, std::span<const Operand> operands,
                     const Order& order, Request request, std::vector<PlanRow>* rows) {
  Problem problem = {binding, parse(binding, equation, operands), operands};
  if (!bind_sizes(*problem.expression, operands, problem.sizes)) {
    binding.advise(equation, operands, order, false);  // which throws, and names the label
    throw Mistake("the operands disagree on a size");
  }
  if (request.semiring != Semiring::Plain) {
    request.type = request.type.value_or(common_type(operands));
    if (!has_semiring(*request.type, request.semiring))
      throw Mistake("this semiring does not take the dtype");
  }
  const auto advice = advice_for(binding, equation, operands, problem.sizes, order, request);
  if (advice->contiguous && request.result_order == ResultOrder::Usual && !binding.has_strides_for_any_path())
    request.result_order = ResultOrder::Rows;
  if (!request.type) request.type = advice->type;
  const std::shared_ptr<Plan> plan = plan_along_cheapest(problem, advice->paths, request, rows);
  if (plan->stages.empty() || request.semiring != Semiring::Plain) return plan;
  plan->original = binding.original_steps(equation, *plan, operands, order, request);
  const bool has_choice = plan->original.path.size() > 1;
  if (!has_choice || !(request.on_originals_path || is_hungrier_than_original(problem, *plan))) return plan;
  const std::shared_ptr<Plan> like_original = plan_along(problem, plan->original.path, request);
  like_original->original = plan->original;
  return like_original;
}

}  // namespace

SharedPlan plan_call(const Binding& binding, std::string_view equation, std::span<const Operand> operands,
                     const Order& order, const Request& request) {
  Key key;
  key.add(&binding, equation, order, request, operands);
  binding.add_device_settings(key, request);
  if (operands.size() > 2 && (order.is_automatic() || request.in_stages)) binding.add_search_settings(key);
  SharedPlan plan = caches().calls.get(key, [&] {
    note_miss();
    return make_plan(binding, equation, operands, order, request, nullptr);
  });
  note_plan(plan);
  return plan;
}

SharedPlan describe_call(const Binding& binding, std::string_view equation, std::span<const Operand> operands,
                         const Order& order, const Request& request, std::vector<PlanRow>& rows) {
  return make_plan(binding, equation, operands, order, request, &rows);
}

SharedPlan plan_part(const Binding& binding, const Expression& expression, std::span<const Operand> operands,
                     const Request& request) {
  Key key;
  key.add(&binding, expression.rank, expression.terms, request, operands);
  binding.add_device_settings(key, request);
  SharedPlan plan = caches().parts.get(key, [&] {
    Problem problem = {binding, std::make_shared<Expression>(expression), operands};
    if (!bind_sizes(expression, operands, problem.sizes))
      throw std::runtime_error("einsum: an operand changed its shape between steps");
    return plan_along(problem, Path(operands.size() - 1, {0, 1}), request);
  });
  note_plan(plan);
  return plan;
}

}  // namespace fasteinsum
