// Runs a plan through calls that autograd and autocast can see.
#pragma once

#include "torch/entry.h"
#include "torch/run.h"

namespace fasteinsum {

bool autocast_is_on(c10::DeviceType device);

// On some devices autocast lowers every operand of an einsum, and this does so. On the others it lowers
// the operands of each matrix product, and this returns the type to lower them to.
std::optional<at::ScalarType> apply_autocast(Tensors& operands);

// Leaves each label where it first stood, in the tensor and in `term`.
at::Tensor take_diagonals(at::Tensor operand, Labels& term);
at::Tensor view_of(const Plan& plan, const at::Tensor& operand);
at::Tensor run_stages(const Plan& plan, Tensors operands, std::optional<Element> asked_type,
                      std::optional<at::ScalarType> lowered);
at::Tensor run_stages_in_semiring(const Plan& plan, Tensors operands);

// A call in slices under autograd or autocast.
// Forward is one program. Backward saves the operands alone, and computes each slice again when its gradients
// are wanted. The plan is the call's in stages, with the cuts that keep both within its limit.
at::Tensor run_in_slices(const Plan& plan, at::TensorList operands, const Spelling& spelling,
                         std::optional<at::ScalarType> lowered);

}  // namespace fasteinsum
