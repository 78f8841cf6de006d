#include "torch/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "engine/host.h"
#include "engine/pages.h"

namespace fasteinsum {
namespace {

// In the order of Element.
constexpr at::ScalarType kScalarTypes[] = {at::kBool,  at::kByte,   at::kChar,         at::kShort,
                                           at::kInt,   at::kLong,   at::kHalf,         at::kBFloat16,
                                           at::kFloat, at::kDouble, at::kComplexFloat, at::kComplexDouble};

struct OurAllocator : c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct PageAllocator final : OurAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kHugePage) return c10::GetCPUAllocator()->allocate(bytes);  // a tensor that was resized
    void* start = with_torchs_errors([&] { return take_pages(bytes); });
    c10::profiledCPUMemoryReporter().New(start, bytes);
    const auto free = [](void* freed) {
      c10::profiledCPUMemoryReporter().Delete(freed);
      give_back_pages(freed);
    };
    return {start, start, free, c10::Device(c10::kCPU)};
  }
};

// torch's own calls posix_memalign, which takes a tenth of a tiny call. This aligns as it does, within a
// block from malloc, and notes in the byte before how far back that begins.
struct TinyAllocator final : OurAllocator {
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kMostBytes = 1024 - kAlignment;  // glibc's per-thread cache holds these

  c10::DataPtr allocate(size_t bytes) override {
    const bool is_ours = bytes > 0 && bytes <= kMostBytes && !c10::memoryProfilingEnabled();
    auto* block = static_cast<uint8_t*>(is_ours ? std::malloc(bytes + kAlignment) : nullptr);
    if (!block) return c10::GetCPUAllocator()->allocate(bytes);
    const uint8_t lead = kAlignment - reinterpret_cast<uintptr_t>(block) % kAlignment;
    block[lead - 1] = lead;
    const auto free = [](void* freed) {
      auto* start = static_cast<uint8_t*>(freed);
      std::free(start - start[-1]);
    };
    return {block + lead, block + lead, free, c10::Device(c10::kCPU)};
  }
};

c10::Allocator* allocator_for(size_t bytes) {
  // Never destroyed, since tensors may outlive every static object.
  static c10::Allocator *const tiny = new TinyAllocator, *const pages = new PageAllocator;
  if (bytes <= TinyAllocator::kMostBytes) return tiny;
  return bytes < kHugePage ? c10::GetCPUAllocator() : pages;
}

at::Tensor uninitialized(at::IntArrayRef sizes, at::IntArrayRef strides, Element type, c10::Device device) {
  if (!device.is_cpu())
    return at::empty_strided(sizes, strides, at::TensorOptions(scalar_type_of(type)).device(device));
  const int64_t bytes = c10::multiply_integers(sizes) * bytes_of(type);
  return at::detail::empty_strided_generic(sizes, strides, allocator_for(bytes),
                                           c10::DispatchKeySet(c10::DispatchKey::CPU), scalar_type_of(type));
}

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

at::Scalar scalar_for(Element type, std::complex<double> value, int64_t whole) {
  // ATen refuses a factor that its type cannot hold, where a product would wrap.
  const int spare_bits = 64 - 8 * bytes_of(type);
  if (type == Element::U8) return whole & 255;
  if (is_integer(type)) return whole << spare_bits >> spare_bits;
  return value.imag() == 0 ? at::Scalar(value.real()) : c10::complex<double>(value);
}

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, Element type, c10::Device device) {
  at::Tensor tensor = uninitialized(sizes, strides, type, device);
  if (poisons_new_memory) at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage()).fill_(255);
  return tensor;
}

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

cpu::Scanned scanned(const at::Tensor& tensor) {
  TORCH_CHECK(is_plain_on_cpu(tensor) && tensor.numel() > 0, "einsum: the kernels cannot read this tensor");
  check_storage(tensor);
  return {operand_of(tensor), {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()))}};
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

c10::SymDimVector label_sizes(const SparseExpression& expression, at::TensorList operands) {
  TORCH_CHECK(operands.size() == expression.operand_count(),
              "a sparse einsum has too few operands, or too many");
  c10::SymDimVector sizes(expression.label_count(), 1);
  size_t operand = 0;
  for (const Labels& term : expression.terms) {
    for (size_t axis = 0; axis < term.size(); ++axis) sizes[term[axis]] = operands[operand].sym_size(axis);
    ++operand;
  }
  for (const Pattern& pattern : expression.patterns) {
    const at::Tensor& last = operands[(operand += pattern.arrays()) - 1];
    for (int axis = 0; axis < std::ssize(pattern.labels); ++axis)
      sizes[pattern.labels[axis]] = axis < pattern.leading ? last.sym_size(axis) : pattern.sizes[axis];
    if (pattern.leading == 0) sizes[pattern.entry] = last.sym_size(0);
  }
  return sizes;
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
  return is_hooked && (needs_gradient(tensors) || is_transformed(tensors))
             ? "a checkpoint, or other saved-tensor hooks"
             : nullptr;
}

bool is_transformed(at::TensorList tensors) {
  const auto is_special = [](const at::Tensor& tensor) {
    return (tensor.key_set().raw_repr() & kWrapperKeys) || (has_tangent(tensor) && autograd_is_on());
  };
  return is_under_transform() || ranges::any_of(tensors, is_special);
}

namespace {

template <class Word>
bool holds_bits(const Word* first, std::span<const std::array<int64_t, 2>> axes, Word ignored, Word wanted) {
  const auto [stride, size] = axes.back();
  Word is_found = 0;
  if (axes.size() > 1) {
    for (int64_t i = 0; i < size && !is_found; ++i)
      is_found = holds_bits(first + i * stride, axes.first(axes.size() - 1), ignored, wanted);
    return is_found;
  }
  typedef Word Words __attribute__((vector_size(16)));
  constexpr int64_t kLanes = sizeof(Words) / sizeof(Word);
  Words are_found = {}, words;
  int64_t i = 0;
  for (; stride == 1 && i + kLanes <= size; i += kLanes) {
    std::memcpy(&words, first + i, sizeof words);
    are_found |= Words((words | ignored) == wanted);
  }
  for (int lane = 0; lane < kLanes; ++lane) is_found |= are_found[lane];
  for (; i < size; ++i) is_found |= (first[i * stride] | ignored) == wanted;
  return is_found;
}

}  // namespace

bool holds_zero(const at::Tensor& tensor, Zero kind) {
  if (tensor.numel() == 0) return false;
  check_storage(tensor);
  const int64_t parts = tensor.is_complex() ? 2 : 1;
  c10::SmallVector<std::array<int64_t, 2>, 6> axes;  // strides and sizes
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) > 0)
      axes.push_back({tensor.stride(axis) * parts, tensor.size(axis)});
  }
  ranges::sort(axes);
  if (!axes.empty() && axes[0][0] == parts) {
    axes[0] = {1, axes[0][1] * parts};
  } else if (axes.empty() || parts > 1) {
    axes.insert(axes.begin(), {1, parts});
  }
  const auto search = [&]<class Word>(Word) {
    constexpr Word kSign = Word(1) << (8 * sizeof(Word) - 1);
    return holds_bits<Word>(static_cast<const Word*>(tensor.const_data_ptr()), axes,
                            kind == Zero::Any ? kSign : 0, kSign);
  };
  const int64_t bytes = tensor.itemsize() / parts;
  return bytes == 2 ? search(uint16_t()) : bytes == 4 ? search(uint32_t()) : search(uint64_t());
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

c10::impl::LocalDispatchKeySet keys_above_autograd() {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  if (!c10::InferenceMode::is_enabled())
    keys.excluded_ = keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  return keys;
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
      (out.is_inference() && !c10::InferenceMode::is_enabled()) || needs_gradient({out}))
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
