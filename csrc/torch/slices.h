// A call in slices under autograd or autocast.
#pragma once

#include "torch/entry.h"

namespace fasteinsum {

// Forward is one program. Backward saves the operands alone, and computes each slice again when its gradients
// are wanted. The plan is the call's in stages, with the cuts that keep both within its limit.
at::Tensor run_in_slices(const Plan& plan, at::TensorList operands, const Spelling& spelling,
                         std::optional<at::ScalarType> lowered);

}  // namespace fasteinsum
