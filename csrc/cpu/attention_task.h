// Cuts an attention into blocks, and shares them among threads.
#pragma once

#include "cpu/kernels/attention/plan.h"

namespace fasteinsum::cpu {

// Its operands are all of Attention's tensors, results too. An infinity or a NaN in one counts as an
// overflow.
class AttentionTask final : public Task {
 public:
  AttentionTask(Attention node, const Machine& machine);

  void run(const Buffer* tensors, const Buffer&, const Context& context) const override;
  StepReport report() const override;

 private:
  // One thread runs a unit's items in order, since they may add to the same gradient of the bias.
  struct Units {
    int64_t count, items_in_each;
    std::function<std::optional<AttentionItem>(int64_t unit, int64_t item)> find;
  };

  double price(const Machine& machine) const;
  void cut_blocks(const Machine& machine);
  void share_forward(const Machine& machine);
  void share_backward(const Machine& machine);
  Units blocks_of_queries(int64_t key_parts) const;
  Units parts_of_keys() const;
  void run_units(const Units& units, void (*loops)(const AttentionPlan&, const AttentionJob&),
                 AttentionJob job, int workers, double cycles_in_all) const;

  AttentionPlan plan_;
  AttentionLoops loops_;
  Pool pool_;
  int workers_;
  int64_t scratch_bytes_, partials_bytes_ = 0;
};

}  // namespace fasteinsum::cpu
