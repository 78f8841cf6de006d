#include "device/host.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <fstream>

#include "cpu/pool.h"
#include "cpu/sets.h"

namespace fasteinsum {
namespace {

// The widest that is built and that torch would use. If there is none, the engine must not run.
cpu::Isa instruction_set() {
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512" && cpu::is_built(cpu::Isa::Avx512)) return cpu::Isa::Avx512;
  if (capability.starts_with("AVX") && cpu::is_built(cpu::Isa::Avx2)) return cpu::Isa::Avx2;
  return cpu::Isa::Portable;
}

#ifdef __x86_64__
bool has_amx() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return instruction_set() == cpu::Isa::Avx512 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1);
}

bool is_amd_with_avx512() { return instruction_set() == cpu::Isa::Avx512 && __builtin_cpu_is("amd"); }

// Intel's processors have the instruction too, but run it no faster than two multiply-adds.
bool pairs_bfloat16() { return is_amd_with_avx512() && __builtin_cpu_supports("avx512bf16"); }

// MKL multiplies complex128 10 to 50% faster than we do (Zen 3, Skylake), but leaves AMD's AVX-512 unused.
bool blas_leads_in(Element type) { return type == Element::C128 && at::hasMKL() && !is_amd_with_avx512(); }
#else
bool blas_leads_in(Element) { return false; }
bool pairs_bfloat16() { return false; }
#endif

// The least side of a product from which a matrix unit should win, copies included. These are estimates
// from the units' rates, which are eight times a float32 FMA or more.
int64_t least_side_for([[maybe_unused]] Element type) {
#if defined(__x86_64__)
  static const bool kHasAmx = has_amx();
  if (type == Element::BF16 && kHasAmx) return 16;
#elif defined(__APPLE__)
  if (type >= Element::F32) return 32;  // through Accelerate
#endif
  return INT64_MAX;
}

// Whether BLAS takes the step in one call, with no copy.
bool is_plain_product(const Step& step) {
  const auto is_dense = [&](Side side) {
    return step.element[side] == step.element[kResult] &&
           span_of(step.dims, side) == footprint(step.dims, side);
  };
  return step.dims.size() == 3 && !step.twins && step.repeats.once() && !step.conjugated[kLeft] &&
         !step.conjugated[kRight] && std::ranges::all_of(kSides, is_dense);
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

cpu::Machine detect_machine() {
  cpu::Machine machine = {instruction_set(), cpu::detect_caches(), 1, run_for_tensors, pairs_bfloat16()};
  if (kMayHaveLostThreads) machine.cycles_per_thread *= 32;
  return machine;
}

}  // namespace

cpu::Machine host_machine() {
  static const cpu::Machine kMachine = detect_machine();
  return kMachine.with_threads(at::get_num_threads());
}

bool aten_leads_on(const Step& step) {
  constexpr int64_t kLeastProducts = 1 << 21, kLeastSideForBlas = 128;
  if (volume(step.dims) < kLeastProducts) return false;
  const Element type = step.element[kResult];
  const int64_t least =
      blas_leads_in(type) && is_plain_product(step) ? kLeastSideForBlas : least_side_for(type);
  const auto is_long = [&](auto role) { return volume(select(step.dims, role)) >= least; };
  return is_long(&Dim::is_row) && is_long(&Dim::is_column) && is_long(&Dim::is_summed);
}

void end_idle_threads() {
  constexpr int kSoftPause = 1;
  static const auto pause = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (pause && !kMayHaveLostThreads) pause(kSoftPause);
}

}  // namespace fasteinsum
