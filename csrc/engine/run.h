// Runs a program that takes addresses, and finds the memory for its intermediates.
#pragma once

#include "core/plan.h"

namespace fasteinsum {

// Below this, releasing the GIL costs more than it frees.
constexpr double kCyclesOfLongWork = 5e4;

// What one run of a plan's program works on.
struct Run {
  const Plan& plan;
  const Buffer* operands;
  Buffer result;
  const Scaling* scaling;  // which may be null
  void (*poll)();          // which may throw to end the run
};

// False if a step may have left the range of its dtype, so that the result cannot be trusted.
[[nodiscard]] bool run_at(const Run& run, std::span<const Operand> operands);

// The same with intermediates that the caller keeps, for a program that takes no addresses and so checks
// none.
void run_with(Workspace& workspace, const Run& run);

// From now on, this thread's runs count their work there. It may be null.
void count_progress_in(Progress* progress);

}  // namespace fasteinsum
