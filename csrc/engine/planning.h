// Finds a call's plan in the cache, or makes it.
#pragma once

#include "engine/binding.h"

namespace fasteinsum {

using SharedPlan = std::shared_ptr<const Plan>;

// Counts as one hit or miss.
SharedPlan plan_call(const Binding& binding, std::string_view equation, std::span<const Operand> operands,
                     const Order& order, const Request& request);

// The same past the cache, with a description.
SharedPlan describe_call(const Binding& binding, std::string_view equation, std::span<const Operand> operands,
                         const Order& order, const Request& request, std::vector<PlanRow>& rows);

// For one step of a call that runs in stages, or of its derivatives. It has one operand or two.
SharedPlan plan_part(const Binding& binding, const Expression& expression, std::span<const Operand> operands,
                     const Request& request);

}  // namespace fasteinsum
