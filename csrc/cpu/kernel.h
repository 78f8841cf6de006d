// What a CPU kernel provides. cpu/table.cpp lists them all.
#pragma once

#include <cmath>
#include <memory>

#include "core/device.h"
#include "core/step.h"
#include "cpu/machine.h"

namespace fasteinsum::cpu {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// One thread's share of a step.
struct Job {
  StepTypes types;  // both operands have one element type
  const void* left;
  const void* right;
  const void* addend;  // or null
  void* result;
  Range blocks;  // of the result
  Range pieces;  // of the sum
  char* scratch;
  const Scaling* scaling;  // if the step is scaled, and then each output must be stored exactly once
  Watch* watch;            // if the step is long

  bool should_stop() const { return watch && watch->should_stop(); }
};

// A step as one kernel has planned it.
struct Kernel {
  virtual ~Kernel() = default;
  virtual void run(const Job& job) const = 0;
  virtual double weight(int64_t /*block*/) const { return 1; }  // its work, against the other blocks'

  const char* name = "";
  int64_t blocks = 1, pieces = 1;  // what threads can share
  bool has_unequal_blocks = false;
  bool swapped = false;       // planning has swapped the step's operands
  int64_t scratch_bytes = 0;  // for each thread
  int64_t copied_bytes = 0;
};

// The usual kernel: a plan, and loops that follow it.
template <class Plan>
struct PlannedKernel final : Kernel {
  void run(const Job& job) const override { loops(plan, job); }
  double weight([[maybe_unused]] int64_t block) const override {
    if constexpr (requires { plan.weight(block); }) return plan.weight(block);
    return 1;
  }

  Plan plan = {};
  void (*loops)(const Plan&, const Job&) = nullptr;
};

// A choice that a family leaves to the cost model.
struct Variant {
  Side lead = kResult;   // the tensor whose memory order the vectors follow
  bool swapped = false;  // they run along the left operand's dimensions
  bool on_matrix_unit = false;
};

// What most tests of whether a kernel applies need to know, counted once.
struct Census {
  explicit Census(const Step& step) {
    for (const Dim& dim : step.dims) {
      rows += dim.is_row();
      columns += dim.is_column();
      kept += dim.is_kept();
      summed += dim.is_summed();
      products *= dim.size;
      outputs *= dim.is_kept() ? dim.size : 1;
    }
  }
  int rows = 0, columns = 0, kept = 0, summed = 0;  // dimensions
  int64_t products = 1, outputs = 1;
};

// With fewer blocks than threads that could have helped, those count as well.
inline double with_idle_threads(double cycles, double blocks, const Machine& machine) {
  return cycles *
         std::clamp(cycles / machine.cycles_per_thread, 1.0, std::max(machine.threads / blocks, 1.0));
}

// No price of a family is lower, which often saves working it out. The last two are for each vector of
// products and of outputs, and hold for a sum of products in a type that is not widened.
struct Floor {
  double call = 0, term = 0, output = 0;
  bool is_by_element = false;  // and not by vector
};

struct Family {
  bool (*applies)(const Step&, const Census&, const Machine&, Variant);
  double (*price)(const Step&, const Machine&, Variant);  // in cycles of one core, without memory traffic
  std::unique_ptr<Kernel> (*plan)(Step&, const Machine&, Variant);
  Floor floor = {};
  bool skips_triangle = false;  // it does half the work for a triangular step
  bool converts = false;        // it alone reads unsigned integers, and widens a semiring's infinity
  bool saturates = false;       // it takes all steps on integers in a semiring, and no others
  // If its price holds for only some of the steps that it can run. Only a test gives it the others.
  bool (*suits)(const Step&, const Machine&) = nullptr;
  bool may_take_addend = false;  // of a step that is not scaled. `applies` has the last word.
};

// Chooses among the CPU kernels.
struct KernelRow {
  const char* name;
  const Family* family;
  Variant variant;
  int64_t least_products;  // in a step, for pricing this row to cost less than it could save
};

extern const std::span<const KernelRow> kKernels;

struct Choice {
  const KernelRow* row;
  double cycles;  // of one core, with the traffic of the three tensors
};

// The cheapest row. Nothing is timed, so a step always gets the same one. There may be none with an addend,
// or within the `most` cycles.
Choice choose(const Step& step, const Machine& machine, double most = INFINITY);
// For tests and benchmarks. Throws std::invalid_argument if the row does not apply.
Choice force(const KernelRow& row, const Step& step, const Machine& machine);

}  // namespace fasteinsum::cpu
