// Runs the nodes of a convolution (core/convolution.h) as one program.
#pragma once

#include "core/convolution.h"
#include "cpu/machine.h"
#include "engine/planning.h"

namespace fasteinsum {

// With `goes_backwards`, the plan is for node.backwards(). The node starts at 0 in each of Convolution's
// tensors, which are the plan's inputs.
SharedPlan plan_convolution(const Convolution& node, bool goes_backwards, const cpu::Machine& machine,
                            bool may_be_winograd);

}  // namespace fasteinsum
