// How a call's result lies in memory.
#pragma once

#include "engine/binding.h"

namespace fasteinsum {

// Throws if no machine could hold it.
void check_result_size(const Sizes& sizes);

// The plan has its expression, its paths and its sizes, which this checks.
Sizes result_strides(const Binding& binding, const Plan& plan, std::span<const Operand> operands,
                     const Sizes& label_sizes, const Request& request);

}  // namespace fasteinsum
