#include "runtime/host.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <torch/csrc/stable/c/shim.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/workers.h"

namespace fasteinsum {
namespace {

const cpu::InstructionSet* instruction_set() {
#ifdef __x86_64__
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return &cpu::kAvx512;
  if (capability == "AVX2") return &cpu::kAvx2;
#endif
  return &cpu::kPortable;
}

#ifdef __x86_64__
bool has_amx() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return instruction_set() == &cpu::kAvx512 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1);
}

// Intel's processors have the instruction too, but run it no faster than two multiply-adds.
bool pairs_bfloat16() {
  return instruction_set() == &cpu::kAvx512 && __builtin_cpu_is("amd") &&
         __builtin_cpu_supports("avx512bf16");
}
#else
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

}  // namespace

cpu::Machine host_machine() {
  static const cpu::Machine kMachine = {instruction_set(), cpu::detect_caches(), 1, pairs_bfloat16()};
  cpu::Machine machine = kMachine;
  machine.threads = at::get_num_threads();
  return machine;
}

bool has_matrix_unit_for(const Step& step) {
  constexpr int64_t kLeastProducts = 1 << 21;
  const int64_t least = least_side_for(step.element[kResult]);
  const auto is_long = [&](auto role) { return volume(select(step.dims, role)) >= least; };
  return volume(step.dims) >= kLeastProducts && is_long(&Dim::is_row) && is_long(&Dim::is_column) &&
         is_long(&Dim::is_summed);
}

Switches& switches() {
  static Switches current;
  return current;
}

// at::parallel_for would run on one thread unless we were compiled with torch's own OpenMP.
void cpu::run_workers(int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  TORCH_CHECK(torch_parallel_for(0, workers, 1, work, context) == AOTI_TORCH_SUCCESS,
              "einsum: a worker thread ran out of memory");
}

}  // namespace fasteinsum
