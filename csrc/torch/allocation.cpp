#include "torch/allocation.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <c10/core/CPUAllocator.h>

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

}  // namespace fasteinsum
