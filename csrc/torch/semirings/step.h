// One step in a semiring, by operators that autograd, torch.func and the compilers can see.
#pragma once

#include "core/step.h"
#include "torch/tensors.h"

namespace fasteinsum {

// Takes one or two operands of the type to compute in. The result is contiguous.
at::Tensor contract_in_semiring(const Expression& expression, at::TensorList operands, Semiring semiring);

}  // namespace fasteinsum
