#include "torch/tensors.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>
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

const uint64_t kWrapperKeys =
    DispatchKeySet({DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchGradWrapper}).raw_repr();
const uint64_t kTransformKeys =
    DispatchKeySet({DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::FuncTorchDynamicLayerBackMode,
                    DispatchKey::FuncTorchVmapMode})
        .raw_repr();

uint64_t unusual_thread_keys() {
  return c10::impl::tls_local_dispatch_key_set().included_.raw_repr() & ~c10::default_included_set.raw_repr();
}

bool autograd_is_on() { return !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality); }

bool is_under_transform() {
  return (unusual_thread_keys() & kTransformKeys) && !at::functorch::getDynamicLayerStack().empty();
}

const char* thread_obstacle() {
  const uint64_t keys = unusual_thread_keys();
  if (keys == 0) return nullptr;
  if (keys & ~kTransformKeys) return "tracing or a dispatch mode";
  const auto functionalizes = [](const auto& layer) {
    return layer.key() == at::functorch::TransformType::Functionalize;
  };
  return ranges::any_of(at::functorch::getDynamicLayerStack(), functionalizes) ? "torch.func.functionalize"
                                                                               : nullptr;
}

// The tensor that a transform has wrapped, or nullptr.
const at::Tensor* wrapped_in(const at::Tensor& tensor) {
  if (!(tensor.key_set().raw_repr() & kWrapperKeys)) return nullptr;
  if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) return &batched->value();
  const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor);
  return wrapper ? &wrapper->value() : nullptr;
}

const char* tensor_obstacle(const at::Tensor& tensor, c10::Device device) {
  if (const at::Tensor* inner = wrapped_in(tensor)) return tensor_obstacle(*inner, device);
  if (tensor.key_set().raw_repr() & ~kPlainKeys) return "a tensor that is not dense on CPU, CUDA, MPS or XPU";
  if (tensor.device() != device) return "operands on different devices";
  return element_of(tensor.scalar_type()) ? nullptr : "a dtype without kernels";
}

}  // namespace

Operand operand_of(const at::Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  return {{*element_of(tensor.scalar_type()), tensor.is_conj(), tensor.is_neg()},
          {sizes.data(), sizes.size()},
          {strides.data(), strides.size()}};
}

TensorOperands::TensorOperands(at::TensorList tensors, bool with_gradients) {
  for (const at::Tensor& tensor : tensors) {
    push_back(operand_of(tensor));
    end()[-1].learns = with_gradients && learns_at_any_level(tensor);
  }
  const auto storage = [&](int i) {
    return tensors[i].unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  };
  find_twins(*this, [&](int a, int b) {
    return storage(a) == storage(b) && storage(a) &&
           tensors[a].storage_offset() == tensors[b].storage_offset();
  });
}

bool has_tangent(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->autograd_meta() && tensor._fw_grad(0).defined();
}

bool is_plain_on_cpu(const at::Tensor& tensor) {
  return !(tensor.key_set().raw_repr() & ~kPlainKeys) && tensor.is_cpu() && element_of(tensor.scalar_type());
}

const char* obstacle(at::TensorList tensors) {
  if (const char* found = thread_obstacle()) return found;
  for (const at::Tensor& tensor : tensors) {
    if (const char* found = tensor_obstacle(tensor, tensors[0].device())) return found;
  }
  return nullptr;
}

const char* obstacle_to_call(at::TensorList tensors) {
  if (const char* found = obstacle(tensors)) return found;
  const bool is_hooked =
      c10::GradMode::is_enabled() && tensors.size() > 1 && at::SavedTensorDefaultHooks::get_hooks();
  return is_hooked && (needs_gradient(tensors) || is_transformed(tensors)) ? "saved-tensor hooks" : nullptr;
}

bool is_transformed(at::TensorList tensors) {
  const auto is_special = [](const at::Tensor& tensor) {
    return (tensor.key_set().raw_repr() & kWrapperKeys) || (has_tangent(tensor) && autograd_is_on());
  };
  return is_under_transform() || ranges::any_of(tensors, is_special);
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
  return ranges::any_of(tensors, &at::Tensor::requires_grad) && c10::GradMode::is_enabled() &&
         autograd_is_on();
}

bool learns_at_any_level(const at::Tensor& tensor) {
  const at::Tensor* inner = wrapped_in(tensor);
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || (inner && learns_at_any_level(*inner));
}

bool may_write_into(const at::Tensor& out, at::TensorList operands) {
  if (tensor_obstacle(out, operands[0].device()) || is_transformed({out}) || out.is_conj() || out.is_neg() ||
      out.is_inference() || needs_gradient({out}))
    return false;
  // Two storages can wrap one buffer, as torch.from_numpy makes them do, so this compares addresses.
  const auto start = [](const at::Tensor& t) { return reinterpret_cast<uintptr_t>(t.storage().data()); };
  const auto overlaps = [&](const at::Tensor& operand) {
    return start(out) < start(operand) + operand.storage().nbytes() &&
           start(operand) < start(out) + out.storage().nbytes();
  };
  return has_distinct_elements(operand_of(out)) && ranges::none_of(operands, overlaps);
}

}  // namespace fasteinsum
