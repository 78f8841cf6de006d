#include "cpu/gemm/matrix_unit.h"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <bit>
#include <cstring>

#include "cpu/task.h"

namespace fasteinsum::cpu {
namespace {

// Without Linux's permission, the first tile instruction would end the process.
bool is_granted() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kBfloat16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBfloat16TilesAndInt8) == kBfloat16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// On small whole numbers, whose sums are exact in any order.
bool agrees_with_vectors(Element type) {
  constexpr int64_t kRows = 19, kColumns = 50, kTerms = 150;
  const int64_t item = bytes_of(type);
  std::vector<char> numbers((kRows + kColumns) * kTerms * item);
  for (size_t i = 0; i < numbers.size() / item; ++i) {
    const int value = int(i * i % 13) - 6;
    const uint16_t stored = type == Element::BF16 ? std::bit_cast<uint32_t>(float(value)) >> 16 : value;
    std::memcpy(&numbers[i * item], &stored, item);
  }
  Step step;
  step.element = {type, type, accumulator_of(type)};
  step.dims.push_back({kRows, {kTerms, 0, kColumns}});
  step.dims.push_back({kColumns, {0, kTerms, 1}});
  step.dims.push_back({kTerms, {1, 1, 0}});
  Machine machine = {Isa::Avx512, detect_caches(), 1, nullptr};
  machine.has_matrix_unit = [] { return true; };
  const auto product = [&](std::string_view kernel) {
    std::vector<char> result(kRows * kColumns * 4);
    const Buffer operands[] = {{numbers.data()}, {&numbers[kRows * kTerms * item]}};
    const Choice choice = force(*ranges::find(kKernels, kernel, &KernelRow::name), step, machine);
    KernelTask(step, machine, choice).run(operands, {result.data()}, {});
    return result;
  };
  return product("gemm on matrix unit") == product("gemm");
}

}  // namespace

bool has_working_matrix_unit() {
  static const bool kWorks =
      is_granted() &&
      ranges::all_of(std::array{Element::BF16, Element::I8, Element::U8}, agrees_with_vectors);
  return kWorks;
}

}  // namespace fasteinsum::cpu
