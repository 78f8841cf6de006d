// A pass in which each entry picks a matrix, as each token picks an expert in "te,td,edf->tf". The entries
// that pick the same one are a *group*. Their rows are copied together, and then are one matrix product.
#pragma once

#include <optional>

#include "cpu/indexed.h"

namespace fasteinsum::cpu {

constexpr int64_t kMostRowsInPiece = 1024;  // of a group, that a thread copies at once

// Which of the two factors holds the matrices, or 2 for the result, as in their gradient. None unless running
// by groups gains.
std::optional<int> find_matrices(const Pass& pass);

double price_groups(const IndexedStep& step, const Machine& machine);

// As run_indexed, but the factors may have 16 bits.
[[nodiscard]] bool run_groups(const IndexedStep& step, int matrices, Element of_factors,
                              const Machine& machine, Watch* watch);

}  // namespace fasteinsum::cpu
