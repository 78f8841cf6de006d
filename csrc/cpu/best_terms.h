// Which term of a max-plus product is the greatest: all that its derivatives need.
#pragma once

#include "cpu/machine.h"

namespace fasteinsum::cpu {

// All three tensors are contiguous. The operands are float32 or float64.
struct BestTerms {
  Element type;
  const void* left;   // batch x rows x terms
  const void* right;  // batch x terms x columns
  int64_t* indices;   // batch x rows x columns: the first of the greatest terms, or one that is NaN
  int64_t batch, rows, terms, columns;
};

void find_best_terms(const BestTerms& product, const Machine& machine);

}  // namespace fasteinsum::cpu
