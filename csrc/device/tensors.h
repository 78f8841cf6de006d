// The engine's element types as ATen's, and new tensors of them.
#pragma once

#include <ATen/core/Tensor.h>

#include <complex>
#include <optional>

#include "core/element.h"

namespace fasteinsum {

std::optional<Element> element_of(at::ScalarType type);
at::ScalarType scalar_type_of(Element type);

// A factor of tensors of this type.
at::Scalar scalar_for(Element type, std::complex<double> value, int64_t whole);

// For tests: new tensors start with every bit set, which is a NaN.
inline bool poisons_new_tensors = false;

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, Element type, c10::Device device);

}  // namespace fasteinsum
