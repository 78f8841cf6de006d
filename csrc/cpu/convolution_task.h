// Cuts a convolution into blocks by the cheapest method, and shares them among threads.
#pragma once

#include "cpu/kernels/convolution/plan.h"

namespace fasteinsum::cpu {

// By a glance at the first kernel. Whole numbers should keep their exact sums, and a mask would only make
// Winograd's loops give up.
bool weights_suit_winograd(const Convolution& node, const char* weights);

// About the least that any blocks could take, found without searching for them.
double least_cycles_of(const Convolution& node, const Machine& machine);

// Its operands are all of Convolution's tensors. It stops and reports an overflow if a sum is not finite, or
// if the weights turn out not to suit Winograd's method.
class ConvolutionTask final : public Task {
 public:
  ConvolutionTask(const Convolution& node, const Machine& machine, bool may_be_winograd);

  void run(const Buffer* tensors, const Buffer&, const Context& context) const override;
  StepReport report() const override;
  ConvolutionPlan::Method method() const { return plan_.method; }

 private:
  ConvolutionItem item_at(int64_t number) const;

  ConvolutionPlan plan_;
  ConvolutionLoops loops_;
  Pool pool_;
  int workers_;
  int64_t items_, scratch_bytes_, partials_bytes_;
};

}  // namespace fasteinsum::cpu
