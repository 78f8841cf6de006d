// A step on a view of 3 by 3 windows is a convolution, which may be faster by Winograd's method, or unfolded.
#pragma once

#include "core/device.h"
#include "cpu/machine.h"

namespace fasteinsum::cpu {

// Infinite for any other step.
double price_as_convolution(const Step& step, const Machine& machine);

// The `direct` task runs wherever the values leave a doubt.
std::unique_ptr<const Task> as_convolution(std::unique_ptr<const Task> direct, const Step& step,
                                           const Machine& machine);

}  // namespace fasteinsum::cpu
