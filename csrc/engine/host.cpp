#include "engine/host.h"

#include <cstdlib>

#include "cpu/kernels/gemm/plan.h"
#include "cpu/sets.h"
#include "platform/cores.h"

namespace fasteinsum {
namespace {

cpu::Isa widest_of_processor() {
  const platform::Features& has = platform::features();
  return has.has_avx512 ? cpu::Isa::Avx512 : has.has_avx2 ? cpu::Isa::Avx2 : cpu::Isa::Portable;
}

// Portable if none is built.
cpu::Isa widest_built(cpu::Isa most) {
  while (most > cpu::Isa::Portable && !cpu::is_built(most)) most = cpu::Isa(int(most) - 1);
  return most;
}

cpu::Machine machine_with(cpu::Isa isa) {
  const platform::Features& has = platform::features();
  cpu::Machine machine = {isa, has.caches, 1, platform::run_on_own_threads};
  if (isa != cpu::Isa::Avx512) return machine;
  // Intel's processors have the instruction too, but run it no faster than two multiply-adds.
  machine.pairs_bfloat16 = has.vendor == platform::Vendor::Amd && has.has_bfloat16;
  machine.has_vnni = has.has_vnni;
  machine.has_matrix_unit = cpu::has_working_matrix_unit;
  return machine;
}

cpu::Machine& own_machine() {
  static cpu::Machine machine = machine_with(widest_built(widest_of_processor()));
  return machine;
}

int threads_without_torch() {
  static const int kThreads = [] {
    const char* setting = std::getenv("OMP_NUM_THREADS");
    const int asked = setting ? std::atoi(setting) : 0;
    return asked > 0 ? asked : platform::count_cores();
  }();
  return kThreads;
}

// A program may pin the calling thread alone, which leaves the others their cores. So this is the most that
// has been seen, looked up again whenever the program asks for another number of threads.
int cores_for(int threads) {
  static std::atomic<int> cores = 0, asked = 0;
  if (asked != threads) {
    cores = std::max(cores.load(), platform::count_cores());
    asked = threads;
  }
  return cores;
}
[[maybe_unused]] const int kCoresAtImport = cores_for(-1);

int (*count_threads)() = threads_without_torch;

}  // namespace

std::atomic<int64_t> limit_of_patch = kNoLimit;
bool poisons_new_memory = false;

int host_threads() {
  // Without MKL, torch's default is all of the machine's processors, even those that a cpuset withholds. Only
  // a count beyond that is surely the user's own wish.
  static const int kProcessors = platform::count_processors();
  const int threads = count_threads();
  return threads > kProcessors ? threads
                               : std::min({threads, cores_for(threads), platform::cores_of_quota()});
}

cpu::Machine host_machine() { return own_machine().with_threads(host_threads()); }
bool suits_processor() { return cpu::is_built(own_machine().isa); }

bool follow_torch(cpu::Isa widest, int (*threads)()) {
  count_threads = threads;
  const cpu::Isa isa = widest_built(widest);
  if (cpu::is_built(isa)) own_machine() = machine_with(isa);
  return cpu::is_built(isa);
}

Switches& switches() {
  static Switches current;
  return current;
}

}  // namespace fasteinsum
