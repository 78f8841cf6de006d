// The one thing that runs: tasks in order, and how long each intermediate lives.
#pragma once

#include "core/cuts.h"
#include "core/device.h"

namespace fasteinsum {

// A tensor that a task reads or writes.
struct Place {
  enum { Input, Result, Intermediate } kind;
  int index;  // of the input, or among the intermediates
  Element type;
  int64_t elements, offset;  // the latter in an arena of Program::arena_bytes()
  bool is_last_use = false;  // of an intermediate
};

// Holds one run's intermediates.
class Workspace {
 public:
  virtual Buffer find(const Place& place) = 0;
  virtual void release(const Place&) {}

 protected:
  ~Workspace() = default;
};

struct ArenaWorkspace final : Workspace {
  explicit ArenaWorkspace(char* memory) : arena(memory) {}
  Buffer find(const Place& place) override { return {arena + place.offset}; }
  char* arena;
};

// The memory that running a program takes.
struct Needs {
  int intermediates = 0;
  int64_t arena_bytes = 0;
  Footprint of_tasks;  // the most that any one takes

  // Makes these enough for something else too, which runs at another time.
  void cover(const Needs& other) {
    intermediates = std::max(intermediates, other.intermediates);
    arena_bytes = std::max(arena_bytes, other.arena_bytes);
    of_tasks = {std::max(of_tasks.intermediates, other.of_tasks.intermediates),
                std::max(of_tasks.scratch, other.of_tasks.scratch)};
  }
};

// All that a program is made from.
struct Contraction {
  const Expression& expression;
  std::span<const Operand> operands;
  const Sizes& sizes;  // by label
  PathSpan path;
  TreeOptions options;
  std::span<const int64_t> result_strides;

  Tree grow() const { return grow_tree(expression, operands, sizes, path, options, result_strides); }
};

class Slices;

class Program {
 public:
  Program();  // for an empty result
  Program(Program&&);
  Program& operator=(Program&&);
  ~Program();
  // Runs one slice after another.
  Program(std::unique_ptr<const Slices> slices, double cycles);
  // Of one task, which takes all the inputs.
  Program(std::unique_ptr<const Task> task, int inputs, bool is_addressed);
  // Of one tree. Adds a description to `rows`, if given.
  Program(const Tree& tree, const Device& device, std::vector<PlanRow>* rows = nullptr);

  // It returns early if the context says to stop.
  void run(const Buffer* inputs, const Buffer& result, Workspace& workspace, const Context& context) const;

  void list_kernels(std::vector<std::string>& names) const;
  const Task& first_task() const { return *instructions_[0].task; }
  bool is_addressed() const { return is_addressed_; }
  const Needs& needs() const { return needs_; }
  int64_t arena_bytes() const { return needs_.arena_bytes; }
  Footprint footprint() const {
    return {arena_bytes() + needs_.of_tasks.intermediates, needs_.of_tasks.scratch};
  }
  double cycles() const { return cycles_; }

 private:
  friend class ProgramBuilder;
  struct Instruction {
    std::unique_ptr<const Task> task;
    std::vector<Place> places;  // the operands', and last the result's
  };

  std::vector<Instruction> instructions_;
  std::unique_ptr<const Slices> slices_;  // in their place
  bool is_addressed_ = false;
  Needs needs_;
  double cycles_ = 0;
};

}  // namespace fasteinsum
