// Finds a call's plan in the cache, or makes it.
#pragma once

#include "engine/binding.h"

namespace fasteinsum {

using SharedPlan = std::shared_ptr<const Plan>;

// Null if the request's decision does not accept it.
SharedPlan plan_call(const Binding& binding, std::string_view equation, std::span<const Operand> operands,
                     const Order& order, const Request& request);

// The same past the cache, with a description.
SharedPlan describe_call(const Binding& binding, std::string_view equation, std::span<const Operand> operands,
                         const Order& order, const Request& request, std::vector<PlanRow>& rows);

// For a stage of a call, or for one of its derivatives. With three or more operands, the request has the
// original's path.
SharedPlan plan_part(const Binding& binding, const Expression& expression, std::span<const Operand> operands,
                     const Request& request);

std::vector<PlanRow> describe_part(const Binding& binding, const Expression& expression,
                                   std::span<const Operand> operands, const Request& request);

// The plan to run in place of one that has left the range of its dtype. It takes the original's steps, and
// writes the same result. Null if those steps are too many to wait for.
SharedPlan plan_like_original(const Binding& binding, const Plan& departed, std::span<const Operand> operands,
                              Request request);

}  // namespace fasteinsum
