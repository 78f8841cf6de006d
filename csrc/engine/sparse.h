// A call with sparse operands (core/pass.h): checks it, finds its plan, and runs that.
#pragma once

#include "cpu/refinements/range.h"
#include "engine/planning.h"
#include "engine/run.h"

namespace fasteinsum {

// The count of entries that a plan of several steps is made for. It serves smaller counts too.
int64_t room_for(int64_t entries, bool has_memory_limit);

// The factors have one type, which sums are kept in, except that 16-bit floats may stand beside float32. Of
// the request, this heeds the device, the semiring, the memory limit, `is_intermediate` and `in_stages`. With
// the last, the result of every stage is a result of the program.
class SparseCall {
 public:
  // It throws a Mistake unless the operands fit the expression, so that no index in range leads outside them.
  SparseCall(const Binding& binding, const SparseExpression& expression, std::span<const Operand> operands,
             const Request& request);

  // It has no program if the request is for gradients, and they are better made one by one.
  const Plan& plan() const { return *plan_; }
  bool is_long() const;
  Sizes sizes_of(const Labels& term) const;
  const Sizes& result_sizes() const { return result_sizes_; }

  // For a plan that takes addresses. The buffers are the operands', and then those of the earlier stages'
  // results, if they were asked for. False if a step may have left the range. A second run has then written
  // the last result alone, unless that `is_intermediate` or a gradient.
  bool run(const Buffer* buffers, const Buffer& result, void (*poll)()) const;

  // The rule for range. Entries set our order of steps, and it can leave the range where the dense call's
  // does not. This plan writes the same result, but computes in double precision. Factors that have that
  // already are scaled by powers of two.
  SharedPlan second_plan(std::span<const cpu::Exponents> of_factors) const;
  Run run_of(const Plan& plan, const Buffer* buffers, const Buffer& result, void (*poll)()) const {
    return {plan, buffers,       result,        nullptr,
            poll, sizes_.data(), result_sizes_, !request_.is_intermediate && request_.gradients == 0};
  }

 private:
  void bind_sizes();
  bool serves_any_count(const Pattern& pattern) const;
  SharedPlan find_plan() const;

  const Binding& binding_;
  const SparseExpression& expression_;
  const std::span<const Operand> operands_;
  const Request& request_;
  Sizes sizes_, result_sizes_;  // the first by label
  SharedPlan plan_;
};

}  // namespace fasteinsum
