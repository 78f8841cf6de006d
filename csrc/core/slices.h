// The outer loop of a program that saves memory: it cuts some labels, and runs every step for each slice.
//
// A slice along a label that the result keeps writes its own part of the result. The slices of a sum are
// added up in three slots, each as large as such a part. The newest slice lies in the middle, and is summed
// with the total on one side of it into the other side. That is an ordinary step, so it serves every
// semiring.
#pragma once

#include "core/program.h"

namespace fasteinsum {

class Program::Slices {
 public:
  // Also tells the `owner` what all this costs.
  Slices(Program& owner, const Contraction& whole, std::span<const Cut> cuts, const Device& device,
         std::vector<PlanRow>* rows);

  void run(const Buffer* inputs, const Buffer& result, Workspace& workspace, const Context& context) const;
  void list_kernels(std::vector<std::string>& names) const { shapes_[0].slice.list_kernels(names); }

 private:
  struct Loop {
    Cut cut;
    int64_t count, last_extent;
    int shape_bit;       // which is set in the number of the shape for a shorter last slice, or 0
    Sizes strides = {};  // from one slice to the next: of each operand, and last of the result
  };

  // The programs for slices of one shape. The last two are empty unless the slots are used.
  struct Shape {
    Program slice, add, store;
  };

  void list_loops(const Contraction& whole, std::span<const Cut> cuts);
  Shape compile(const Contraction& whole, int shape, const Device& device, std::vector<PlanRow>* rows) const;
  void account(Program& owner, const Sizes& sizes, std::vector<PlanRow>* rows);

  std::vector<Loop> loops_;  // innermost first, and so the sums before the others
  std::vector<Shape> shapes_;
  std::vector<Element> types_;  // of each operand, and last of the result
  int64_t count_ = 1, slices_of_sum_ = 1;
  bool uses_slots_;
  int64_t slot_elements_ = 1;
  Place slots_ = {};
};

}  // namespace fasteinsum
