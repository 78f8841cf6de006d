// The product of two sparse matrices on the CPU, row by row (Gustavson's method), with its rows in order.
#pragma once

#include <array>

#include "torch/tensors.h"

namespace fasteinsum {

// Where each row's entries begin, and their columns. Both are contiguous int64, and have been checked.
using CompressedRows = std::pair<at::Tensor, at::Tensor>;

CompressedRows pattern_of_product(const CompressedRows& left, const CompressedRows& right, int64_t columns);

// The patterns are those of left, right and their product, and two of them come with values. This gives the
// values of the third, as the derivative of the sum of left[i, j] * right[j, k] * product[i, k]. So it is the
// product itself, and each of its gradients.
at::Tensor missing_values(const std::array<CompressedRows, 3>& patterns,
                          const std::array<std::optional<at::Tensor>, 3>& values, int64_t columns);

}  // namespace fasteinsum
