// Plans a call that is plainly one step, without a tree and with no search for layouts. Where shapes keep
// changing, that search would take longer than it could save.
#pragma once

#include "engine/planning.h"

namespace fasteinsum {

// Nothing if the call is another, or if the search is worth its time. A null plan is as in plan_call.
std::optional<SharedPlan> plan_one_step(const Binding& binding,
                                        const std::shared_ptr<const Expression>& expression,
                                        std::span<const Operand> operands, const Sizes& sizes,
                                        const Request& request);

void describe_one_step(const Plan& plan, std::span<const Operand> operands, const Sizes& sizes,
                       std::vector<PlanRow>& rows);

}  // namespace fasteinsum
