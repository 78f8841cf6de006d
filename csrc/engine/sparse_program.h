// Makes the program of a sparse call, from passes and dense steps.
#pragma once

#include <cmath>

#include "engine/planning.h"

namespace fasteinsum {

struct SparseProblem {
  const SparseExpression& expression;
  std::span<const Operand> operands;
  const Request& request;
  Sizes sizes;         // by label, with the most entries that a run may have
  Labels nearly_full;  // the entry labels of the patterns that may be written out for the dense kernels
};

// Python orders the steps, unless there is only one.
std::vector<SparseStage> sparse_stages(const Binding& binding, const SparseExpression& expression,
                                       const Sizes& sizes, double most_elements = INFINITY);

SharedPlan plan_sparse(const Binding& binding, const SparseProblem& problem);

// The steps of the `first` plan, on copies of the factors in double precision, each times 2 to the power of
// its shift. The problem has the true counts of entries.
SharedPlan plan_in_double(const Binding& binding, const SparseProblem& problem, const Plan& first,
                          std::span<const int> shifts);

}  // namespace fasteinsum
