// Runs a pass on the indexed kernel.
#pragma once

#include "cpu/indexed.h"

namespace fasteinsum::cpu {

class PassTask final : public Task {
 public:
  // Chooses the result's strides, unless the pass has them, and those of the gradients. With gradients, the
  // cycles are infinite unless one sweep gains, and then it must not run. The last gradient is the task's
  // result, and the others follow the operands.
  PassTask(Pass& pass, const Machine& machine);

  // It throws a Mistake if an index is out of range.
  void run(const Buffer* operands, const Buffer& result, const Context& context) const override;
  StepReport report() const override {
    return {matrices_ ? "products by groups" : pass_.gradients.empty() ? "indexed" : "indexed gradients"};
  }
  // The one factor that may stay in 16 bits, unless the pass runs by groups.
  std::optional<int> table_as_it_lies() const;

 private:
  int choose_inner_label(const Pass& pass) const;
  std::optional<int64_t> stride_of_entries(const Layout& layout) const;
  IndexedTensor indexed(const Layout& layout) const;
  int64_t size_of(int label, int64_t entries) const;
  int64_t elements_of(const Labels& term, int64_t entries) const;
  std::vector<IndexedGradient> gradients_with(int64_t entries) const;
  IndexedStep step_with(int64_t entries) const;
  std::optional<Layout> layout_of_copy(size_t factor, int64_t entries) const;
  std::unique_ptr<char[]> copy_if_it_gains(size_t factor, IndexedStep& step) const;

  Pass pass_;
  Machine machine_;
  Labels dense_;                 // those that the pattern leaves free
  int inner_;                    // the one that vectors run along, or -1
  std::optional<int> matrices_;  // see cpu/groups.h
  // The leading axes of the pattern that need coordinates, since some tensor has no one stride for the
  // entries.
  // The first of them then runs as compressed rows of equal length.
  std::vector<int> counted_;
};

// A bound on what a pass that may copy takes beyond its operands and its result.
double most_bytes_to_run(const Pass& pass, const Machine& machine);

}  // namespace fasteinsum::cpu
