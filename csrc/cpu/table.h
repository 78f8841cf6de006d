// Chooses among the CPU kernels.
#pragma once

#include "cpu/kernel.h"

namespace fasteinsum::cpu {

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

// The cheapest row. Nothing is timed, so a step always gets the same one.
Choice choose(const Step& step, const Machine& machine);
// For tests and benchmarks. Throws std::invalid_argument if the row does not apply.
Choice force(const KernelRow& row, const Step& step, const Machine& machine);

}  // namespace fasteinsum::cpu
