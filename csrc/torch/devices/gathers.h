// A pass from torch's own operators: gather, a dense einsum, and scatter.
#pragma once

#include <cmath>

#include "core/pass.h"
#include "torch/tensors.h"

namespace fasteinsum::aten {

// A step in a semiring that could take more than the `most_bytes`, with its backward pass, is a Mistake.
void require_room(const SparseExpression& step, at::TensorList operands, double most_bytes,
                  bool holds_terms = false);

// It serves every device but the CPU. In a semiring, autograd and the transforms can see its operators, and
// that gives a pass its derivatives. Checking the indices waits for the device. A semiring that has to
// hold all its terms for them must fit the `most_bytes`.
at::Tensor run_by_gathers(const SparseExpression& pass, at::TensorList operands, Semiring semiring,
                          double most_bytes = INFINITY);

}  // namespace fasteinsum::aten
