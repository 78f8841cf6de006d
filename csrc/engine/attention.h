// Runs an attention (core/attention.h). Its plan takes less time to make than to look up, so none is cached,
// and a cache of keys may grow from call to call at no cost.
#pragma once

#include "core/attention.h"
#include "cpu/machine.h"
#include "engine/run.h"

namespace fasteinsum {

// It throws a Mistake unless the operands fit the expression.
Sizes sizes_of_attention(const Expression& expression, std::span<const Operand> operands);

class AttentionCall {
 public:
  // No size may be 0, except in forward those of the keys and of the dot product.
  AttentionCall(Attention node, const cpu::Machine& machine);

  double cycles() const { return plan_.program->cycles(); }
  StepReport report() const { return plan_.program->first_task().report(); }

  // There is a buffer for each of Attention's tensors. False if a result has an infinity or a NaN.
  bool run(const Buffer* tensors, const Spelling& spelling, void (*poll)()) const;

 private:
  Plan plan_;
};

}  // namespace fasteinsum
