// Asks Python as seldom as possible.
#pragma once

#include "engine/binding.h"

namespace fasteinsum {

// Only the operands' ranks matter.
std::shared_ptr<const Expression> parse(const Binding& binding, std::string_view equation,
                                        std::span<const Operand> operands);

// The paths and the type for a call whose operands agree on their `label_sizes`.
std::shared_ptr<const Advice> advice_for(const Binding& binding, std::string_view equation,
                                         std::span<const Operand> operands, const Sizes& label_sizes,
                                         const Order& order, const Request& request);

}  // namespace fasteinsum
