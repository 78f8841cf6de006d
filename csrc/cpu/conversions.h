// Takes out of a tree the conversions that our kernels can do without.
#pragma once

#include "core/device.h"

namespace fasteinsum::cpu {

// Wherever it is cheaper, a step reads two narrow integers as they are, or a real operand beside a complex
// one.
void skip_conversions(Tree& tree, const Device& device);

}  // namespace fasteinsum::cpu
