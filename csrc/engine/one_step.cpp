#include "engine/one_step.h"

#include "cpu/costs.h"
#include "engine/host.h"
#include "engine/results.h"
#include "engine/signs.h"

namespace fasteinsum {
namespace {

// A step that takes this many cycles beyond the least that its work could take is left to the search. Plain
// products come in every shape, and seldom gain from it.
constexpr double kWorthSearching = 3000, kWorthSearchingProduct = 3e6, kNearEnoughProduct = 4;

double cycles_worth_searching(const Step& step, const Spelling& spelling) {
  const Element type = step.element[kLeft];
  const cpu::Geometry geometry = host_machine().geometry();
  const double least =
      double(volume(step.dims)) / geometry.lanes(type) * cpu::cost::multiply_add(geometry, type) +
      cpu::cost::kCachedByte * (step.bytes(kLeft) + step.bytes(kRight) + step.bytes(kResult));
  return spelling.is_part ? kWorthSearchingProduct + kNearEnoughProduct * least : kWorthSearching + least;
}

}  // namespace

std::optional<SharedPlan> plan_one_step(const Binding& binding,
                                        const std::shared_ptr<const Expression>& expression,
                                        std::span<const Operand> operands, const Sizes& sizes,
                                        const Request& request) {
  const Element type = request.type.value_or(operands[0].type);
  const bool has_own_type = request.type || type >= Element::I64;  // torch may widen the others
  if (operands.size() != 2 || !has_own_type || request.in_stages ||
      request.result_order == ResultOrder::Preferred || request.memory_limit != kNoLimit ||
      !request.cuts.empty() || !binding.runs_natively(request.hardware) || switches().forced)
    return std::nullopt;
  const auto plan = std::make_shared<Plan>();
  plan->expression = expression;
  plan->path = {{0, 1}};
  plan->sizes.assign(sizes.begin(), sizes.begin() + expression->rank);
  plan->type = type;
  plan->scaled = request.scaled;
  plan->original.is_known = true;
  plan->original.path = plan->path;
  plan->strides = result_strides(binding, *plan, operands, sizes, request);
  std::optional<Step> step = only_step(*expression, operands, sizes,
                                       {.result = type,
                                        .semiring = request.semiring,
                                        .scaled = request.scaled,
                                        .addend_strides = request.addend_strides},
                                       plan->strides);
  if (!step) return std::nullopt;
  if (ranges::none_of(step->dims, &Dim::is_summed))
    find_last_step(plan->original, binding, {}, *expression, operands, nullptr, request.spelling);
  step->adds_to_zero = !is_integer(type) && !plan->original.ends_in_product;

  const double worth_searching = cycles_worth_searching(*step, request.spelling);
  const double most = request.decision ? request.decision->most_cycles() : INFINITY;
  std::unique_ptr<const Task> task =
      binding.device_for(request)->compile_within(*step, std::min(most, worth_searching));
  if (!task) return most <= worth_searching ? std::optional(SharedPlan()) : std::nullopt;
  plan->program.emplace(std::move(task), 2 + step->has_addend, true);
  return plan;
}

void describe_one_step(const Plan& plan, std::span<const Operand> operands, const Sizes& sizes,
                       std::vector<PlanRow>& rows) {
  const Tree tree = grow_tree(*plan.expression, operands, sizes, plan.path, {plan.type}, plan.strides);
  rows.push_back(row_for(tree, tree.root, plan.program->first_task().report()));
}

}  // namespace fasteinsum
