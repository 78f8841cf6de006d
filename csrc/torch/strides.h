// The strides that torch.einsum gives its results. Callers .view() them, so they are part of the contract.
#pragma once

#include "core/expression.h"

namespace fasteinsum {

// Exact for one or two operands. With more it follows the last pair of the path if that is a
// matrix product, and is otherwise contiguous. So it is with an empty axis, where our path is not torch's.
Sizes torch_strides(const Expression& expression, std::span<const Operand> operands, const Sizes& sizes,
                    const Path& path);

// The same under vmap, whose axes are the result's first `mapped`: they lie outside all the others.
Sizes mapped_strides(const Expression& expression, std::span<const Operand> operands, const Sizes& sizes,
                     const Path& path, int mapped);

}  // namespace fasteinsum
