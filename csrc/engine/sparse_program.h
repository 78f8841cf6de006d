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

struct SparseStages {
  std::vector<SparseStage> stages;
  std::vector<int> exposed;  // as in SparseOrder
};

// Python orders the steps, unless there is only one.
SparseStages sparse_stages(const Binding& binding, const SparseExpression& expression, const Sizes& sizes,
                           Avoid avoid, double most_elements = INFINITY);

SharedPlan plan_sparse(const Binding& binding, const SparseProblem& problem);

// Writes the result of the `first` plan from copies of the factors in double precision, each times 2 to the
// power of its shift. The problem has the true counts of entries.
SharedPlan plan_in_double(const Binding& binding, const SparseProblem& problem, const Plan& first,
                          std::span<const int> shifts, bool are_factors_finite);

}  // namespace fasteinsum
