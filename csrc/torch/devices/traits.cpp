#include "torch/devices/traits.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace fasteinsum::aten {
namespace {

// Measured on AMD Zen 3 with MKL. Its bmm has a plain kernel for tiny matrices, and
// otherwise loops over addmm unless the result is contiguous (LinearAlgebra.cpp). torch.einsum hands oneDNN
// row-major copies of single matrices.
constexpr DeviceTraits kCpu = {.launch = 16e3,
                               .matrix = 300,
                               .multiply_add = 0.06,
                               .tile = 4,
                               .strided_batch_is_a_loop = true,
                               .any_strides_below = 400,
                               .halves_need_rows = true,
                               .is_measured = true};

// Estimates, not measurements: 5 us a launch, copies at 500 GB/s, 25 TFLOP/s, and 132 multiprocessors.
constexpr DeviceTraits kGpu = {.launch = 2.5e6,
                               .matrix = 500,
                               .multiply_add = 0.04,
                               .tile = 32,
                               .least_gain = 1.5,
                               .blocks_to_fill = 264};

// The numbers are pytorch's issues and pull requests.
constexpr DeviceTraits kMps = {
    .launch = kGpu.launch,
    .matrix = kGpu.matrix,
    .multiply_add = kGpu.multiply_add,
    .tile = kGpu.tile,
    .blocks_to_fill = INT64_MAX,    // so never a loop's offsets (178056), nor a batch of stride 0 (180236)
    .drops_conjugation = true,      // 177474
    .multiplies_by_zero = true,     // 187521, up to torch 2.13
    .needs_whole_result = true,     // 104832: any other out= is left unwritten on macOS 14
    .longest_sum = 32766,           // 195163: M1 and M2 read past the operands from 32,767 terms on,
    .least_side_of_long_sum = 16,   // if both sides of the result are this long
    .longest_complex_sum = 2048,    // 167727, in bmm
    .largest_view = INT32_MAX,      // macOS 15 refuses a view of more, and 197636 needs contiguous operands
    .largest_operand = UINT32_MAX,  // 197636: wrong past this, whatever the strides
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

bool may_widen_now(c10::DeviceType device) {
  if (device != c10::kCUDA) return true;
  at::Context& context = at::globalContext();
  return !context.allowFP16AccumulationCuBLAS() && context.blasPreferredBackend() != at::BlasBackend::Ck;
}

}  // namespace fasteinsum::aten
