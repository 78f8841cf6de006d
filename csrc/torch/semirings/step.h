// One step in a semiring, by operators that autograd, torch.func and the compilers can see.
#pragma once

#include "core/step.h"
#include "torch/tensors.h"

namespace fasteinsum {

// Takes one or two operands. The result is contiguous, and has the call's `type`, or float32 for 16 bits.
at::Tensor contract_in_semiring(const Expression& expression, at::TensorList operands, Semiring semiring,
                                Element type);

}  // namespace fasteinsum
