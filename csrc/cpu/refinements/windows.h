// A step on a view of 3 by 3 windows is a convolution, which Winograd's method does with fewer products.
#pragma once

#include "core/device.h"
#include "cpu/machine.h"

namespace fasteinsum::cpu {

// Infinite for any other step.
double price_winograd(const Step& step, const Machine& machine);

// The `direct` task runs wherever the values leave a doubt.
std::unique_ptr<const Task> by_winograd(std::unique_ptr<const Task> direct, const Step& step,
                                        const Machine& machine);

}  // namespace fasteinsum::cpu
