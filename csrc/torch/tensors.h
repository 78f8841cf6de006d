// Where torch's tensors meet the engine: which ones it can read and write.
#pragma once

#include "core/expression.h"
#include "torch/allocation.h"

namespace fasteinsum {

using Tensors = c10::SmallVector<at::Tensor, 6>;

Operand operand_of(const at::Tensor& tensor);

struct TensorOperands : Operands {
  explicit TensorOperands(at::TensorList tensors, bool with_gradients = false);
};

// Whether it is dense, unwrapped and on the CPU, with a dtype that has kernels. This is the quickest test.
bool is_plain_on_cpu(const at::Tensor& tensor);
// Why torch has to run a call on these itself, or nullptr.
const char* obstacle(at::TensorList tensors);
// The same for a call that a program makes. A hook may match what is saved with what torch would have saved,
// as a checkpoint does with a second pass that need not be patched.
const char* obstacle_to_call(at::TensorList tensors);
// Whether torch.func or forward mode has to see the call, which must then go through our operator.
bool is_transformed(at::TensorList tensors);
bool has_tangent(const at::Tensor& tensor);

// Raises if the storage is too small for the tensor, as after FSDP has freed it.
void check_storage(const at::Tensor& tensor);
bool needs_gradient(at::TensorList tensors);
// Whether it needs one here, or outside any of the transforms that have wrapped it.
bool learns_at_any_level(const at::Tensor& tensor);
// Whether kernels may store to it while they read the operands.
bool may_write_into(const at::Tensor& out, at::TensorList operands);

}  // namespace fasteinsum
