// The entry for sparse calls on tensors. Python has taken their operands apart, as core/pass.h describes.
#pragma once

#include <c10/util/FunctionRef.h>

#include "engine/request.h"
#include "torch/tensors.h"

namespace fasteinsum {

struct SparseOptions {
  Semiring semiring = Semiring::Plain;
  int64_t memory_limit = kNoLimit;
  bool is_intermediate = false;  // then a result that may have left the range is undefined
};

// Planning is done by the time that `before_long_work` is called.
at::Tensor sparse_einsum(
    const SparseExpression& expression, at::TensorList operands, const SparseOptions& options = {},
    c10::function_ref<void()> before_long_work = [] {});

// The gradients of these factors of a pass, in one sweep over its entries. There are none if they have to be
// made one by one: where that is faster, or where a product may have left the range.
Tensors gradients_in_one_sweep(const SparseExpression& pass, at::TensorList operands,
                               const at::Tensor& cotangent, std::span<const int> factors,
                               const SparseOptions& options);

// The same as the operator fasteinsum::sparse_einsum, which tracers and transforms can see. Its result is
// contiguous.
at::Tensor call_sparse_operator(const SparseExpression& expression, at::TensorList operands,
                                const SparseOptions& options);

// These three are for operands with derivatives.

// The same call with no label twice in one factor.
SparseExpression without_diagonals(SparseExpression expression, Tensors& operands);
// Gives a result its history. The `values` are the operands, and then the results of all but the last of the
// `stages`, if there are any.
at::Tensor record_sparse(const SparseExpression& expression, at::TensorList values, const at::Tensor& result,
                         int64_t memory_limit, std::span<const SparseStage> stages = {});
at::Tensor sparse_einsum_in_semiring(const SparseExpression& expression, at::TensorList operands,
                                     const SparseOptions& options);

}  // namespace fasteinsum
