// Makes a program from its nodes. A node is a task and the values that it reads, so it can be of any kind,
// and have any number of readers.
#pragma once

#include "core/program.h"

namespace fasteinsum {

// Values have numbers: the inputs count from 0, and each node's result takes the next.
class ProgramBuilder {
 public:
  // Adds a description of each tree to `rows`, if given.
  ProgramBuilder(int inputs, const Device& device, std::vector<PlanRow>* rows = nullptr)
      : inputs_(inputs), device_(device), rows_(rows), first_row_(rows ? rows->size() : 0) {}

  // These two return the new value. A tree reads the values that are given, or else the inputs.
  int add(std::unique_ptr<const Task> task, std::vector<int> operands, Element type, int64_t elements);
  int add_tree(const Tree& tree, std::span<const int> operands = {});

  // The last value is the result. Each run brings buffers for any `more_results`, after its inputs.
  Program finish(std::span<const int> more_results = {});

 private:
  struct Pending {
    std::unique_ptr<const Task> task;
    std::vector<int> operands;
    Place place;
    size_t end_of_rows;
    int readers_to_come = 0;

    int64_t bytes() const { return place.elements * bytes_of(place.type); }
  };

  int inputs_;
  const Device& device_;
  std::vector<PlanRow>* rows_;
  size_t first_row_;
  std::vector<Pending> nodes_;
};

}  // namespace fasteinsum
