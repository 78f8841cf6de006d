// Cuts a convolution into blocks by the cheapest method, and shares them among threads.
#pragma once

#include "cpu/kernels/convolution/plan.h"

namespace fasteinsum::cpu {

// Its operands are all of Convolution's tensors. An infinity or a NaN in its result counts as an overflow.
class ConvolutionTask final : public Task {
 public:
  ConvolutionTask(const Convolution& node, const Machine& machine, bool may_be_winograd);

  void run(const Buffer* tensors, const Buffer&, const Context& context) const override;
  StepReport report() const override;

 private:
  ConvolutionItem item_at(int64_t number) const;

  ConvolutionPlan plan_;
  ConvolutionLoops loops_;
  Pool pool_;
  int workers_;
  int64_t items_, scratch_bytes_, partials_bytes_;
};

}  // namespace fasteinsum::cpu
