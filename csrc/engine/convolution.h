// Runs the nodes of a convolution (core/convolution.h) as one program.
#pragma once

#include "core/convolution.h"
#include "cpu/machine.h"
#include "engine/planning.h"

namespace fasteinsum {

// With `goes_backwards`, the plan is for node.backwards(). Its inputs are all of Convolution's tensors.
SharedPlan plan_convolution(const Convolution& node, bool goes_backwards, const cpu::Machine& machine,
                            bool may_be_winograd);

}  // namespace fasteinsum
