#include "aten/devices.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace fasteinsum::aten {
namespace {

// Measured on AMD Zen 3 with MKL. Its bmm has a plain kernel for tiny matrices, and
// otherwise loops over addmm unless the result is contiguous (LinearAlgebra.cpp).
constexpr DeviceTraits kCpu = {.launch = 16e3,
                               .matrix = 300,
                               .multiply_add = 0.06,
                               .tile = 4,
                               .strided_batch_is_a_loop = true,
                               .any_strides_below = 400};

// Estimates, not measurements: 5 us a launch, copies at 500 GB/s, and 25 TFLOP/s.
constexpr DeviceTraits kGpu = {.launch = 2.5e6, .matrix = 500, .multiply_add = 0.04, .tile = 32};

constexpr DeviceTraits kMps = {
    .launch = kGpu.launch,
    .matrix = kGpu.matrix,
    .multiply_add = kGpu.multiply_add,
    .tile = kGpu.tile,
    .drops_conjugation = true,        // pytorch 177474: bmm ignores the conjugate bit
    .needs_contiguous_result = true,  // pytorch 104832: a strided out= is left unwritten
    .longest_sum = 32766,             // pytorch 195163: M1 and M2 read past the operands from 32,767 on
    .most_elements =
        INT32_MAX,  // pytorch 197636: wrong past 2^32 elements in any tensor; half leaves a margin
};

bool has_widening_bmm(c10::DispatchKey key) {
  const auto bmm = c10::Dispatcher::singleton().findSchema({"aten::bmm", "dtype_out"});
  return bmm && bmm->hasKernelForDispatchKey(key);
}

}  // namespace

DeviceTraits traits_of(c10::DeviceType device) {
  if (device == c10::kCPU) return kCpu;
  if (device == c10::kMPS) return kMps;
  DeviceTraits traits = kGpu;
  traits.widens_halves = device == c10::kCUDA || has_widening_bmm(c10::DispatchKey::XPU);
  return traits;
}

}  // namespace fasteinsum::aten
