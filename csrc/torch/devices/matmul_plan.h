// Lowers a step with a sum to mm or bmm, copying as few bytes as it can.
//
// Dimensions of one role that continue each other, in every tensor that is not copied, form a run.
// One run each becomes the rows, the columns and the sum, and the longest other kept run the batch,
// even if an operand lacks it and so has batch stride 0. The runs that are left become a short loop.
// Copying a tensor frees its strides, so that runs grow. All eight choices of copies are priced.
#pragma once

#include <vector>

#include "core/step.h"
#include "torch/devices/traits.h"

namespace fasteinsum::aten {

struct MatmulPlan {
  bool swapped;  // the step's right operand is bmm's first, and the sides below follow bmm
  Element operand_type, product_type;
  // For a copied tensor, its dimensions with the original's strides on the left and the copy's in the result.
  std::array<bool, 3> copied;
  std::array<std::vector<Dim>, 3> copies;
  Dim batch, rows, columns, sum;
  std::vector<Dim> loops;
  // What keeps a call clear of the device's faults: the most terms, and whether operands must be contiguous.
  int64_t sum_piece;
  bool dense;
  bool by_matrices;  // a call of mm for each, in place of bmm
  int64_t copied_bytes, launches;
  double cost;
};

MatmulPlan plan_matmul(const Step& step, const DeviceTraits& device);

}  // namespace fasteinsum::aten
