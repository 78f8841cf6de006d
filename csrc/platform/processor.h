// What this processor is and has. Nothing else asks it.
#pragma once

#include <cstdint>

namespace fasteinsum::platform {

enum class Vendor : uint8_t { Amd, Intel, Apple, Other };

struct Caches {
  int64_t l1, l2, l3;  // data cache bytes: the first two per core
};

struct Features {
  Vendor vendor = Vendor::Other;
  bool has_avx2 = false;    // with FMA and F16C
  bool has_avx512 = false;  // F, BW, DQ and VL, and the next three with it
  bool has_bfloat16 = false, has_float16 = false, has_vnni = false;
  bool has_matrix_unit = false;  // AMX, for bfloat16 and int8
  Caches caches = {};
};

const Features& features();

// Without the system's permission, the first instruction on the matrix unit would end the process.
bool request_matrix_unit();

}  // namespace fasteinsum::platform
