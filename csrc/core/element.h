// The element types that the engine computes with, named without torch's headers.
#pragma once

#include <cstdint>

namespace fasteinsum {

enum class Element : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, C64, C128 };

constexpr int64_t bytes_of(Element type) {
  constexpr int64_t kBytes[] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
  return kBytes[static_cast<int>(type)];
}

constexpr bool is_integer(Element type) { return type <= Element::I64; }
constexpr bool is_half(Element type) { return type == Element::F16 || type == Element::BF16; }
constexpr bool is_complex(Element type) { return type >= Element::C64; }

// The type that sums are kept in. Narrow integers wrap to the same low bits in 32.
constexpr Element accumulator_of(Element type) {
  if (is_half(type)) return Element::F32;
  return type < Element::I32 ? Element::I32 : type;
}

}  // namespace fasteinsum
