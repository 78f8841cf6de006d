// The sign of a zero, which decides on which side of their cut angle, sqrt and atan2 land.
//
// A sum starts from +0, so a zero that it gives is +0 whatever the order of its terms. A bare product gives
// its zeros the sign of its factors. So our last step has to be of the kind that the original's is.
#pragma once

#include "engine/binding.h"

namespace fasteinsum {

// Sets `original.ends_in_product`. Where that depends on NumPy's own path, it sets the path too. The path
// that the call has `asked_for` may be null.
void find_last_step(OriginalSteps& original, const Binding& binding, std::string_view equation,
                    const Expression& expression, std::span<const Operand> operands, const Path* asked_for,
                    const Spelling& spelling);

// Whether zeros get the same signs along two paths that end in bare products. Real factors give the same sign
// in any order, so it is enough that the same operands go into each of the sums that are multiplied.
bool gives_same_signs(const Expression& expression, std::span<const Operand> operands, PathSpan first,
                      PathSpan second, bool is_complex);

}  // namespace fasteinsum
