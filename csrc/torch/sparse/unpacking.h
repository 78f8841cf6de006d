// Takes a sparse tensor apart for a repeated call. torch's own accessors would take a quarter of a small one.
#pragma once

#include "torch/tensors.h"

namespace fasteinsum {

// Each operand in COO or CSR gives way to its values, without gradients. Its arrays of indices go to the end.
// A subclass or a wrapper stays as it is.
void unpack_sparse(Tensors& operands);

}  // namespace fasteinsum
