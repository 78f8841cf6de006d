// Where torch's tensors meet the engine: their element types, new ones, and which ones it can read and write.
#pragma once

#include <ATen/core/Tensor.h>

#include <complex>
#include <optional>

#include "core/dims.h"
#include "core/element.h"
#include "core/expression.h"
#include "cpu/refinements/range.h"
#include "engine/run.h"

namespace fasteinsum {

// The engine's element types as ATen's, and new tensors of them.
std::optional<Element> element_of(at::ScalarType type);
at::ScalarType scalar_type_of(Element type);

// A factor of tensors of this type.
at::Scalar scalar_for(Element type, std::complex<double> value, int64_t whole);

// Runs the body, and raises torch's own error if the engine runs out of memory.
template <class Body>
auto with_torchs_errors(const Body& body) try {
  return body();
} catch (const OutOfMemory& refusal) {
  C10_THROW_ERROR(OutOfMemoryError, refusal.what());
}

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, Element type, c10::Device device);

// Where torch's tensors meet the engine: which ones it can read and write.
using Tensors = c10::SmallVector<at::Tensor, 6>;

Operand operand_of(const at::Tensor& tensor);

// Of a tensor that is plain, on the CPU, and not empty.
cpu::Scanned scanned(const at::Tensor& tensor);

struct TensorOperands : Operands {
  explicit TensorOperands(at::TensorList tensors, bool with_gradients = false);
};

// The size of each label, which may be symbolic. One that is not used has size 1.
c10::SymDimVector label_sizes(const SparseExpression& expression, at::TensorList operands);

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

// Of a plain tensor of floats on the CPU. The parts of a complex number count on their own.
enum class Zero { Any, Negative };
bool holds_zero(const at::Tensor& tensor, Zero kind);

// Raises if the storage is too small for the tensor, as after FSDP has freed it.
void check_storage(const at::Tensor& tensor);
bool needs_gradient(at::TensorList tensors);
// Whether it needs one here, or outside any of the transforms that have wrapped it.
bool learns_at_any_level(const at::Tensor& tensor);
// Whether kernels may store to it while they read the operands.
bool may_write_into(const at::Tensor& out, at::TensorList operands);

// This thread's keys, with autograd and version counters on again if the caller is below them.
c10::impl::LocalDispatchKeySet keys_above_autograd();

}  // namespace fasteinsum
