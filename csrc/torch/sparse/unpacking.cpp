#include "torch/sparse/unpacking.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

namespace fasteinsum {
namespace {

// It shares the whole's count of changes, so that backward notices one in place.
at::Tensor alias_of(const at::Tensor& part, const at::Tensor& whole) {
  const c10::VariableVersion version =
      whole.is_inference() ? c10::VariableVersion(0) : whole.unsafeGetTensorImpl()->version_counter();
  return at::Tensor(part.unsafeGetTensorImpl()->shallow_copy_and_detach(version, true));
}

void unpack_list(const at::Tensor& list, const at::SparseTensorImpl& parts, Tensors& operands, size_t place) {
  const at::Tensor indices = parts.indices();
  operands[place] = alias_of(parts.values(), list);
  for (int64_t axis = 0; axis < indices.size(0); ++axis) {
    operands.push_back(alias_of(indices, list));
    operands.back().unsafeGetTensorImpl()->set_sizes_and_strides(
        indices.sizes().slice(1), indices.strides().slice(1),
        indices.storage_offset() + axis * indices.stride(0));
  }
}

void unpack_rows(const at::Tensor& matrix, const at::SparseCsrTensorImpl& parts, Tensors& operands,
                 size_t place) {
  operands[place] = alias_of(parts.values(), matrix);
  operands.push_back(alias_of(parts.compressed_indices(), matrix));
  operands.push_back(alias_of(parts.plain_indices(), matrix));
}

}  // namespace

void unpack_sparse(Tensors& operands) {
  for (size_t place = 0, count = operands.size(); place < count; ++place) {
    const at::Tensor operand = operands[place];
    if (operand.layout() == at::kStrided || operand.key_set().has(c10::DispatchKey::Python) ||
        is_transformed({operand}))
      continue;
    // A wrapper has the layout of what it wraps, but none of its parts.
    const c10::TensorImpl* const inside = operand.unsafeGetTensorImpl();
    if (const auto* list = dynamic_cast<const at::SparseTensorImpl*>(inside))
      unpack_list(operand, *list, operands, place);
    const auto* rows = dynamic_cast<const at::SparseCsrTensorImpl*>(inside);
    if (rows && operand.layout() == at::kSparseCsr) unpack_rows(operand, *rows, operands, place);
  }
}

}  // namespace fasteinsum
