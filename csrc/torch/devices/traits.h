// What the lowering knows about each kind of device: its costs, and the faults to steer around.
#pragma once

#include <c10/core/DeviceType.h>

#include <cstdint>

namespace fasteinsum::aten {

struct DeviceTraits {
  // Costs, as the bytes that a permuting copy moves in the same time.
  double launch;
  double matrix;                         // each matrix of a batch
  double multiply_add;                   // in float32
  int64_t tile;                          // a matrix's sides are rounded up to this
  bool strided_batch_is_a_loop = false;  // bmm into a result with gaps launches once for each matrix
  int64_t any_strides_below = 0;         // bmm copies no matrix that takes fewer products than this

  bool halves_need_rows = false;  // mm is slow on 16-bit floats unless its first operand is row-major

  // On a device whose costs are estimates, anything but the one call that torch.einsum would make has to
  // promise this gain, with calls that each have this many blocks of the result to spread over the device.
  bool is_measured = false;
  double least_gain = 1;
  int64_t blocks_to_fill = 0;

  // Faults.
  bool drops_conjugation = false;
  bool multiplies_by_zero = false;  // with beta=0, baddbmm keeps a NaN that its result held
  bool needs_whole_result = false;  // contiguous, and at the start of its storage
  int64_t longest_sum = INT64_MAX, least_side_of_long_sum = 0;
  int64_t longest_complex_sum = INT64_MAX;  // if set, complex operands must be contiguous too
  int64_t largest_view = INT64_MAX, largest_operand = INT64_MAX;  // in elements

  bool widens_halves = false;  // bmm can give float32 from 16-bit operands
};

DeviceTraits traits_of(c10::DeviceType device);

// Whether torch's present settings let bmm widen, on a device that has such a kernel.
bool may_widen_now(c10::DeviceType device);

}  // namespace fasteinsum::aten
