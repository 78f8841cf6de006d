#include "runtime/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>

#include "runtime/pages.h"

namespace fasteinsum {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// In the order of Element.
constexpr at::ScalarType kScalarTypes[] = {at::kBool,  at::kByte,   at::kChar,         at::kShort,
                                           at::kInt,   at::kLong,   at::kHalf,         at::kBFloat16,
                                           at::kFloat, at::kDouble, at::kComplexFloat, at::kComplexDouble};

// Naming what is harmless, not what is not, means that a key which torch adds later falls back.
const uint64_t kPlainKeys =
    DispatchKeySet({DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::MPS, DispatchKey::XPU,
                    DispatchKey::AutogradCPU, DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA,
                    DispatchKey::AutocastMPS, DispatchKey::AutocastXPU, DispatchKey::ADInplaceOrView,
                    DispatchKey::Conjugate, DispatchKey::Negative})
        .raw_repr();

}  // namespace

std::optional<Element> element_of(at::ScalarType type) {
  static constexpr auto kElements = [] {
    std::array<std::optional<Element>, size_t(at::ScalarType::NumOptions)> elements;
    for (size_t i = 0; i < std::size(kScalarTypes); ++i) elements[size_t(kScalarTypes[i])] = Element(i);
    return elements;
  }();
  return kElements[size_t(type)];
}

at::ScalarType scalar_type_of(Element type) { return kScalarTypes[int(type)]; }

Operand operand_of(const at::Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  return {{sizes.data(), sizes.size()},
          {strides.data(), strides.size()},
          *element_of(tensor.scalar_type()),
          tensor.is_conj(),
          tensor.is_neg()};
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

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, Element type, c10::Device device) {
  if (!device.is_cpu())
    return at::empty_strided(sizes, strides, at::TensorOptions(scalar_type_of(type)).device(device));
  const int64_t bytes = c10::multiply_integers(sizes) * bytes_of(type);
  try {
    return at::detail::empty_strided_generic(sizes, strides, allocator_for(bytes),
                                             DispatchKeySet(DispatchKey::CPU), scalar_type_of(type));
  } catch (const c10::Error&) {
    TORCH_CHECK_WITH(
        OutOfMemoryError, false, "einsum: cannot allocate ", bytes / 0x1p30,
        " GiB. If that is the result, it is too large; if not, pass memory_limit= or a better path");
  }
}

}  // namespace fasteinsum
