// This process's processor, and the switches that tests and benchmarks set.
#pragma once

#include "cpu/kernel.h"
#include "engine/request.h"

namespace fasteinsum {

// On our own threads, as many as torch would use if it is loaded, and else as there are cores. A cpuset and a
// container's quota limit both.
cpu::Machine host_machine();
int host_threads();

// Whether the build has kernels for this processor. If not, running one would crash.
bool suits_processor();

// From now on, takes torch's instruction set and thread count. False if there are no kernels for that set.
bool follow_torch(cpu::Isa widest, int (*threads)());

struct Switches {
  bool aten_on_cpu = false;  // also set by FASTEINSUM_ENGINE
  const cpu::KernelRow* forced = nullptr;
  std::optional<Hardware> lower_as = {};       // run another device's lowering, guards and all, on the CPU
  std::optional<cpu::Machine> processor = {};  // to plan for: such plans can be described, but must not run
  bool aten_leads = false;                     // as if ATen were the faster for every matrix product
  bool takes_every_matmul = false;             // whatever it is likely to gain
  bool borrows_blas_threads = true;            // where OpenBLAS lets us
  int tuning_epoch = 0;  // how often tuning has been turned on. Until then, a GPU gets only ATen.
};

Switches& switches();

// What patch(memory_limit=) has set.
extern std::atomic<int64_t> limit_of_patch;

// For tests: new memory starts with every bit set, which is a NaN.
extern bool poisons_new_memory;

}  // namespace fasteinsum
