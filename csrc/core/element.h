// The element types that the engine computes with, named without torch's headers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/containers.h"

namespace fasteinsum {

enum class Element : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, C64, C128 };

// As torch and NumPy spell them.
constexpr std::string_view kElementNames[] = {"bool",    "uint8",   "int8",      "int16",
                                              "int32",   "int64",   "float16",   "bfloat16",
                                              "float32", "float64", "complex64", "complex128"};

constexpr std::string_view name_of(Element type) { return kElementNames[int(type)]; }

constexpr std::optional<Element> element_named(std::string_view name) {
  const auto* found = ranges::find(kElementNames, name);
  return found == std::end(kElementNames) ? std::nullopt : std::optional(Element(found - kElementNames));
}

constexpr int64_t kElementBytes[] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
constexpr int64_t bytes_of(Element type) { return kElementBytes[int(type)]; }

constexpr bool is_integer(Element type) { return type <= Element::I64; }
constexpr bool is_half(Element type) { return type == Element::F16 || type == Element::BF16; }
constexpr bool is_complex(Element type) { return type >= Element::C64; }

constexpr Element real_of(Element complex) { return complex == Element::C64 ? Element::F32 : Element::F64; }

// The type that sums are kept in. Narrow integers wrap to the same low bits in 32.
constexpr Element accumulator_of(Element type) {
  if (is_half(type)) return Element::F32;
  return type < Element::I32 ? Element::I32 : type;
}

// By torch's rules: the later of the two, unless that cannot hold the other.
constexpr Element promoted(Element a, Element b) {
  const Element earlier = std::min(a, b), later = std::max(a, b);
  if (earlier == Element::U8 && later == Element::I8) return Element::I16;
  if (earlier == Element::F16 && later == Element::BF16) return Element::F32;
  if (earlier == Element::F64 && later == Element::C64) return Element::C128;
  return later;
}

}  // namespace fasteinsum
