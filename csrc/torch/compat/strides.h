// The strides that torch.einsum gives its results. Callers .view() them, so they are part of the contract.
#pragma once

#include "core/expression.h"

namespace fasteinsum {

// Of the result that torch computes along this path. The result's first `mapped` axes are vmap's.
Sizes torch_strides(const Expression& expression, std::span<const Operand> operands, const Sizes& sizes,
                    PathSpan path, int mapped);

}  // namespace fasteinsum
