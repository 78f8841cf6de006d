#include "device/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "device/pages.h"

namespace fasteinsum {
namespace {

// In the order of Element.
constexpr at::ScalarType kScalarTypes[] = {at::kBool,  at::kByte,   at::kChar,         at::kShort,
                                           at::kInt,   at::kLong,   at::kHalf,         at::kBFloat16,
                                           at::kFloat, at::kDouble, at::kComplexFloat, at::kComplexDouble};

at::Tensor uninitialized(at::IntArrayRef sizes, at::IntArrayRef strides, Element type, c10::Device device) {
  if (!device.is_cpu())
    return at::empty_strided(sizes, strides, at::TensorOptions(scalar_type_of(type)).device(device));
  const int64_t bytes = c10::multiply_integers(sizes) * bytes_of(type);
  try {
    return at::detail::empty_strided_generic(sizes, strides, allocator_for(bytes),
                                             c10::DispatchKeySet(c10::DispatchKey::CPU),
                                             scalar_type_of(type));
  } catch (const c10::Error&) {
    TORCH_CHECK_WITH(
        OutOfMemoryError, false, "einsum: cannot allocate ", bytes / 0x1p30,
        " GiB. If that is the result, it is too large; if not, pass memory_limit= or a better path");
  }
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
  if (poisons_new_tensors)
    at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage()).fill_(255);
  return tensor;
}

}  // namespace fasteinsum
