#include "cpu/kernels/gemm/plan.h"

#include <bit>
#include <cstring>

#include "cpu/task.h"

namespace fasteinsum::cpu {
namespace {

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
  Machine machine = {Isa::Avx512, platform::features().caches, 1, nullptr};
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
      platform::request_matrix_unit() &&
      ranges::all_of(std::array{Element::BF16, Element::I8, Element::U8}, agrees_with_vectors);
  return kWorks;
}

}  // namespace fasteinsum::cpu
