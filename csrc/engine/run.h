// Runs a program that takes addresses, and finds the memory for its intermediates.
#pragma once

#include "core/program.h"

namespace fasteinsum {

// Below this, releasing the GIL costs more than it frees.
constexpr double kCyclesOfLongWork = 5e4;

// `poll` may throw to end the run. The `scaling` may be null.
void run_at(const Program& program, const Buffer* operands, const Buffer& result, const Scaling* scaling,
            void (*poll)());

// The same with intermediates that the caller keeps, for any program.
void run_with(Workspace& workspace, const Program& program, const Buffer* operands, const Buffer& result,
              const Scaling* scaling, void (*poll)());

// From now on, this thread's runs count their work there. It may be null.
void count_progress_in(Progress* progress);

}  // namespace fasteinsum
