// A pass from torch's own operators: gather, a dense einsum, and scatter.
#pragma once

#include <cmath>

#include "core/pass.h"
#include "torch/tensors.h"

namespace fasteinsum::aten {

// It serves every device but the CPU. In a semiring, autograd and the transforms can see its operators, and
// that gives a pass its derivatives. Checking the indices waits for the device. A semiring that could hold
// more than the `most_bytes` for them is a Mistake.
at::Tensor run_by_gathers(const SparseExpression& pass, at::TensorList operands, Semiring semiring,
                          double most_bytes = INFINITY);

}  // namespace fasteinsum::aten
