// A tree compiled to CPU kernels. Immutable, and holds no pointer to data.
#pragma once

#include "cpu/kernel.h"
#include "cpu/slicing.h"

namespace fasteinsum::cpu {

struct ProgramOptions {
  bool may_slice = true;
  int forced_candidate = -1;  // for tests and benchmarks: wherever it applies, use this one
  std::vector<PlanRow>* rows = nullptr;
};

class Program {
 public:
  Program(const Tree& tree, const Machine& machine, const ProgramOptions& options);
  Program(Program&&);
  ~Program();

  struct Memory {
    const void* const* inputs;
    void* result;
    char* arena;  // arena_bytes() of it
  };
  // Calls `poll`, which may throw, between steps and between rounds of slices.
  void run(const Memory& memory, void (*poll)()) const;

  int64_t arena_bytes() const { return arena_bytes_; }
  double cycles() const { return cycles_; }

 private:
  struct Place {
    enum { Nowhere, Input, Result, InArena } kind = Nowhere;
    int64_t at = 0;

    char* in(const Memory& memory) const;
  };
  struct Sliced;
  struct Instruction {
    std::optional<Kernel> kernel;
    std::unique_ptr<const Sliced> sliced;
    Place left, right, result;
  };

  std::vector<Instruction> instructions_;
  int64_t arena_bytes_ = 0;
  double cycles_ = 0;
};

}  // namespace fasteinsum::cpu
