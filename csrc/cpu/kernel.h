// A step bound to the CPU kernel that the cost model prefers.
#pragma once

#include <memory>
#include <optional>
#include <variant>

#include "cpu/job.h"

namespace fasteinsum::cpu {

using Choice = std::variant<StreamChoice, GemmChoice>;

// Every way to run a step. Tests and benchmarks ask for one by its index.
constexpr int kCandidates = 9;
std::optional<Choice> price_candidate(const Step& step, const Machine& machine, int index);

// The cheapest candidate. Nothing is timed, so a step always gets the same one.
Choice choose(const Step& step, const Machine& machine);
// Cycles of one core, with the traffic of the three tensors.
double cycles_of(const Step& step, const Choice& choice);

// Immutable, and holds no pointer to data. Both operands must have one element type.
class Kernel {
 public:
  Kernel(Step step, const Machine& machine, const Choice& choice);

  void run(const void* left, const void* right, void* result) const;
  double cycles() const { return cycles_; }
  StepReport report() const;

 private:
  void run_split_sum(Job job) const;
  void run_share(Job job) const;

  StepTypes types_;
  const InstructionSet* isa_;
  std::variant<StreamPlan, GemmPlan> plan_;
  bool swapped_ = false;
  double cycles_;
  int workers_;
  int64_t tasks_, sums_, grains_, outputs_;
  // With too few outputs to share, each worker sums a range into a result of its own, and
  // this kernel adds those in a fixed order.
  std::unique_ptr<const Kernel> combine_;
};

}  // namespace fasteinsum::cpu
