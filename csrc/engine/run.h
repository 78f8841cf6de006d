// Runs a program that takes addresses, and finds the memory for its intermediates.
#pragma once

#include "core/program.h"

namespace fasteinsum {

// Below this, releasing the GIL costs more than it frees.
constexpr double kCyclesOfLongWork = 5e4;

void run_at(const Program& program, const Buffer* operands, const Buffer& result, const Context& context);

}  // namespace fasteinsum
