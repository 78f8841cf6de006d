// One thread's share of a step: what crosses into the code of an instruction set.
#pragma once

#include "cpu/gemm_plan.h"
#include "cpu/stream_plan.h"

namespace fasteinsum::cpu {

struct Range {
  int64_t begin, end;
};

struct Job {
  StepTypes types;
  const StreamPlan* stream;  // one of these two is set
  const GemmPlan* gemm;
  const void* left;
  const void* right;
  void* result;
  Range tasks;  // of the result
  Range sums;   // of the sum's pieces or blocks
  char* scratch;
};

}  // namespace fasteinsum::cpu
