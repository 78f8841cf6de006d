// Skips the zeros of an operand that is held densely, such as a table of coefficients or a one-hot routing.
#pragma once

#include "core/device.h"
#include "cpu/machine.h"

namespace fasteinsum::cpu {

// Where looking is cheap beside the product, the task that this gives looks at the operands on each run. If
// one is mostly zeros and the other is finite, it runs an indexed step, and otherwise the `dense` task.
std::unique_ptr<const Task> skipping_zeros(std::unique_ptr<const Task> dense, const Step& step,
                                           const Machine& machine);

}  // namespace fasteinsum::cpu
