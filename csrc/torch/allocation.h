// The engine's element types as ATen's, and new tensors of them.
#pragma once

#include <ATen/core/Tensor.h>

#include <complex>
#include <optional>

#include "core/dims.h"
#include "core/element.h"

namespace fasteinsum {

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

}  // namespace fasteinsum
