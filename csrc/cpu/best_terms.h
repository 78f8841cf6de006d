// A max-plus or min-plus product that also tells which term is the best: all that its derivatives need.
#pragma once

#include "cpu/machine.h"

namespace fasteinsum::cpu {

// All four tensors are contiguous, and all but the indices are float32 or float64.
struct BestTerms {
  Element type;
  bool is_greatest;
  const void* left;   // batch x rows x terms
  const void* right;  // batch x terms x columns
  void* values;       // batch x rows x columns
  // The first of the best terms, or one that is NaN. Where the value is the empty sum, it is `terms`.
  int64_t* indices;
  int64_t batch, rows, terms, columns;
};

void find_best_terms(const BestTerms& product, const Machine& machine);

}  // namespace fasteinsum::cpu
