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

  // Faults.
  bool drops_conjugation = false;
  bool needs_contiguous_result = false;
  int64_t longest_sum = INT64_MAX;
  int64_t most_elements = INT64_MAX;

  bool widens_halves = false;  // bmm can give float32 from 16-bit operands
};

DeviceTraits traits_of(c10::DeviceType device);

}  // namespace fasteinsum::aten
