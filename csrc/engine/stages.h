// Cuts a call into the stages that autograd and autocast see.
#pragma once

#include "engine/binding.h"

namespace fasteinsum {

// One stage for each step of the path, and one for each sum within a single operand. Their operands have had
// their diagonals taken.
std::vector<Stage> split_into_stages(const Expression& expression, std::span<const Operand> operands,
                                     const Path& path);

// Makes one stage of neighbouring ones, wherever forward and backward together then take clearly less time,
// and the graph holds no more. Such a stage and each of its gradients is a program, which can fuse its steps
// and take another order.
void join_stages(Plan& plan, const Binding& binding, std::span<const Operand> operands,
                 const Sizes& label_sizes, const Request& request);

}  // namespace fasteinsum
