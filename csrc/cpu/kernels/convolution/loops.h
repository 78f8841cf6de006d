// The loops of convolutions; cpu/kernels/convolution/plan.h has the scheme.
// Each of these headers builds on those above it.
#include "cpu/kernels/blocks.h"
#include "cpu/kernels/pairs.h"

#include "cpu/kernels/convolution/patches.h"

#include "cpu/kernels/convolution/depthwise.h"
#include "cpu/kernels/convolution/direct.h"
#include "cpu/kernels/convolution/unfolded.h"
#include "cpu/kernels/convolution/weights.h"
#include "cpu/kernels/convolution/winograd.h"

template <template <class> class Method, class Real>
struct ConvolutionBy {
  static int64_t scratch_bytes(const ConvolutionPlan& plan) {
    const ConvolutionJob without_memory = {};
    Patches<Real> patches(plan, without_memory);
    [[maybe_unused]] const Method<Real> method(patches);
    return patches.taken_bytes();
  }
  static void run(const ConvolutionPlan& plan, const ConvolutionJob& job) {
    Patches<Real> patches(plan, job);
    Method<Real> method(patches);
    patches.begin();
    const auto should_stop = [&] { return *job.is_in_doubt || (job.watch && job.watch->should_stop()); };
    for (ConvolutionItem item; !should_stop() && job.next(item);) method.run(item);
  }
  static constexpr ConvolutionLoops kLoops = {scratch_bytes, run, WeightGradient<Real>::merge};
};

template <class Real>
ConvolutionLoops loops_in(const ConvolutionPlan& plan) {
  return plan.node.is_for_weights    ? ConvolutionBy<WeightGradient, Real>::kLoops
         : plan.is_winograd()        ? ConvolutionBy<Winograd, Real>::kLoops
         : plan.is_unfolded()        ? ConvolutionBy<Unfolded, Real>::kLoops
         : plan.is_short_depthwise() ? ConvolutionBy<Depthwise, Real>::kLoops
                                     : ConvolutionBy<Direct, Real>::kLoops;
}

ConvolutionLoops loops_for_convolution(const ConvolutionPlan& plan) {
  return plan.node.type == Element::F64 ? loops_in<double>(plan) : loops_in<float>(plan);
}
