// Where torch's tensors meet the engine: which ones it can read, and how it makes new ones.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "plan/expression.h"

namespace fasteinsum {

std::optional<Element> element_of(at::ScalarType type);
at::ScalarType scalar_type_of(Element type);
Operand operand_of(const at::Tensor& tensor);

// Why torch has to run this call itself, or nullptr if nothing but values is involved.
const char* thread_obstacle();
const char* tensor_obstacle(const at::Tensor& tensor, c10::Device device);

// Raises if the storage is too small for the tensor, as after FSDP has freed it.
void check_storage(const at::Tensor& tensor);
bool needs_gradient(at::TensorList tensors);

at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, Element type, c10::Device device);

}  // namespace fasteinsum
