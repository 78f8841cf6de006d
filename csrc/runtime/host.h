// This process: its processor, its threads, and the switches that tests and benchmarks use.
#pragma once

#include <c10/core/DeviceType.h>

#include <optional>

#include "cpu/machine.h"
#include "step/step.h"

namespace fasteinsum {

// With the instruction set that torch uses, and the calling thread's thread count.
cpu::Machine host_machine();

// Whether ATen reaches matrix hardware on this processor that our kernels do not.
bool has_matrix_unit_for(const Step& step);

// For just before a fork. GNU OpenMP waits for ever in a child whose parent had started its threads, and we
// start them for far smaller calls than torch does. Afterwards both processes start new ones on demand.
void end_idle_threads();

struct Switches {
  bool aten_on_cpu = false;
  int forced_candidate = -1;
  std::optional<c10::DeviceType> lower_as;  // run another device's lowering, guards and all, on the CPU
};

Switches& switches();

}  // namespace fasteinsum
