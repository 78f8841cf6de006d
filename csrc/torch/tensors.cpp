#include "torch/tensors.h"

#include <c10/core/GradMode.h>

namespace fasteinsum {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// Naming what is harmless, not what is not, means that a key which torch adds later falls back.
const uint64_t kPlainKeys =
    DispatchKeySet({DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::MPS, DispatchKey::XPU,
                    DispatchKey::AutogradCPU, DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA,
                    DispatchKey::AutocastMPS, DispatchKey::AutocastXPU, DispatchKey::ADInplaceOrView,
                    DispatchKey::Conjugate, DispatchKey::Negative})
        .raw_repr();

}  // namespace

Operand operand_of(const at::Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  return {{sizes.data(), sizes.size()},
          {strides.data(), strides.size()},
          *element_of(tensor.scalar_type()),
          tensor.is_conj(),
          tensor.is_neg()};
}

Operands operands_of(at::TensorList tensors) {
  Operands operands;
  for (const at::Tensor& tensor : tensors) operands.push_back(operand_of(tensor));
  return operands;
}

const char* thread_obstacle() {
  const uint64_t included = c10::impl::tls_local_dispatch_key_set().included_.raw_repr();
  return included & ~c10::default_included_set.raw_repr()
             ? "tracing, a dispatch mode or a torch.func transform"
             : nullptr;
}

const char* tensor_obstacle(const at::Tensor& tensor, c10::Device device) {
  if (tensor.key_set().raw_repr() & ~kPlainKeys) return "a tensor that is not dense on CPU, CUDA, MPS or XPU";
  if (tensor.device() != device) return "operands on different devices";
  if (!element_of(tensor.scalar_type())) return "a dtype without kernels";
  if (tensor.unsafeGetTensorImpl()->autograd_meta() && tensor._fw_grad(0).defined())
    return "forward-mode differentiation";
  return nullptr;
}

void check_storage(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t elements = tensor.storage_offset() + 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) elements += (sizes[axis] - 1) * strides[axis];
  TORCH_CHECK(elements * tensor.itemsize() <= tensor.storage().nbytes(), "einsum: a tensor of shape ", sizes,
              " needs ", elements * tensor.itemsize(), " bytes, but its storage has been resized to ",
              tensor.storage().nbytes());
}

bool needs_gradient(at::TensorList tensors) {
  return std::ranges::any_of(tensors, &at::Tensor::requires_grad) && c10::GradMode::is_enabled() &&
         !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality);
}

bool may_write_into(const at::Tensor& out, at::TensorList operands) {
  if (tensor_obstacle(out, operands[0].device()) || out.is_conj() || out.is_neg() || out.is_inference() ||
      needs_gradient({out}))
    return false;
  // Two storages can wrap one buffer, as torch.from_numpy makes them do, so this compares addresses.
  const auto start = [](const at::Tensor& t) { return reinterpret_cast<uintptr_t>(t.storage().data()); };
  const auto overlaps = [&](const at::Tensor& operand) {
    return start(out) < start(operand) + operand.storage().nbytes() &&
           start(operand) < start(out) + out.storage().nbytes();
  };
  return has_distinct_elements(operand_of(out)) && std::ranges::none_of(operands, overlaps);
}

}  // namespace fasteinsum
