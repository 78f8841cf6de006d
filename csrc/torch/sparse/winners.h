// The maximum or minimum over the entries, with derivatives. A loop finds the entry that wins each output,
// and torch's own operators then add up that entry's factors.
#pragma once

#include <span>

#include "torch/tensors.h"

namespace fasteinsum {

// Each entry takes one row of the matrix. With a single column, that stands for all.
struct PickedRows {
  at::Tensor matrix, rows;
};

// `targets` says for which row of `empty` each entry competes. All indices have been checked. A tie goes to
// the first entry.
at::Tensor best_sums(std::span<const PickedRows> factors, const at::Tensor& targets, const at::Tensor& empty,
                     bool is_maximum);

}  // namespace fasteinsum
