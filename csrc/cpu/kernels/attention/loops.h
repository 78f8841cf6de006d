// The loops of attention; cpu/kernels/attention/plan.h has the scheme.
// Each of these headers builds on those above it.
#include "cpu/kernels/blocks.h"
#include "cpu/kernels/pairs.h"

#include "cpu/kernels/attention/weights.h"

#include "cpu/kernels/attention/mover.h"

#include "cpu/kernels/attention/scores.h"

#include "cpu/kernels/attention/backward.h"
#include "cpu/kernels/attention/few_queries.h"
#include "cpu/kernels/attention/forward.h"

template <class Loops>
int64_t scratch_of(const AttentionPlan& plan) {
  const AttentionJob without_memory = {};
  Mover<typename Loops::Real> mover(plan, without_memory);
  [[maybe_unused]] const Loops loops(mover);
  return mover.taken_bytes();
}

template <class Loops>
void run_items(const AttentionPlan& plan, const AttentionJob& job) {
  Mover<typename Loops::Real> mover(plan, job);
  Loops loops(mover);
  for (AttentionItem item; !job.should_stop() && job.next(item);) {
    mover.locate(item.matrix);
    loops.run(item);
  }
}

template <class Real>
void merge_parts(const AttentionPlan& plan, const AttentionJob& job) {
  Mover<Real> mover(plan, job);
  for (AttentionItem item; job.next(item);) {
    mover.locate(item.matrix);
    for (int64_t query = item.queries.begin; query < item.queries.end; ++query) mover.merge(query);
  }
}

template <class Loops>
constexpr AttentionLoops kLoopsOf = {scratch_of<Loops>, run_items<Loops>, merge_parts<typename Loops::Real>};

AttentionLoops loops_for_attention(const AttentionPlan& plan) {
  const bool is_double = plan.node.type == Element::F64;
  if (plan.node.is_backward()) return is_double ? kLoopsOf<Backward<double>> : kLoopsOf<Backward<float>>;
  if (!plan.has_few_queries) return is_double ? kLoopsOf<Forward<double>> : kLoopsOf<Forward<float>>;
  switch (plan.node.type) {
    case Element::F16: return kLoopsOf<FewQueries<Element::F16>>;
    case Element::BF16: return kLoopsOf<FewQueries<Element::BF16>>;
    case Element::F32: return kLoopsOf<FewQueries<Element::F32>>;
    default: return kLoopsOf<FewQueries<Element::F64>>;
  }
}
