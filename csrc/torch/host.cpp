#include "torch/host.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>

#include <fstream>

#include "cpu/pool.h"
#include "engine/host.h"

namespace fasteinsum {
namespace {

cpu::Isa torchs_instruction_set() {
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return cpu::Isa::Avx512;
  return capability.starts_with("AVX") ? cpu::Isa::Avx2 : cpu::Isa::Portable;
}

// Whether this process is a fork that has not run exec since, by the kernel's flags (see proc_pid_stat(5)).
bool is_plain_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  unsigned flags = 0;
  std::sscanf(line.c_str() + line.rfind(')') + 1, " %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & kForkedWithoutExec;
}

// A process that was forked before we could end its OpenMP threads would wait for them for ever, so
// there we leave them alone for any call that torch would run on one thread.
const bool kMayHaveLostThreads = is_plain_fork();

// at::parallel_for would run on one thread unless we were compiled with torch's own OpenMP.
void run_on_torchs_threads(int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  TORCH_CHECK_WITH(OutOfMemoryError, torch_parallel_for(0, workers, 1, work, context) == AOTI_TORCH_SUCCESS,
                   "einsum: a worker thread ran out of memory");
}

void run_for_tensors(int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  cpu::run_unless_stalled(run_on_torchs_threads, workers, work, context);
}

}  // namespace

bool adopt_torchs_settings() { return follow_torch(torchs_instruction_set(), at::get_num_threads); }

cpu::Machine on_torchs_threads(cpu::Machine machine) {
  machine.pool = run_for_tensors;
  if (kMayHaveLostThreads) machine.cycles_per_thread *= 32;
  return machine;
}

void end_idle_threads() {
  constexpr int kSoftPause = 1;
  static const auto pause = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (pause && !kMayHaveLostThreads) pause(kSoftPause);
}

}  // namespace fasteinsum
