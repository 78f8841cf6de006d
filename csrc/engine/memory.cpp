#include "engine/memory.h"

namespace fasteinsum {
namespace {

std::atomic<int64_t> limit_of_patch = INT64_MAX;

}  // namespace

int64_t patch_limit() { return limit_of_patch.load(std::memory_order_relaxed); }
void set_patch_limit(int64_t bytes) { limit_of_patch = bytes; }

bool may_need_slices(const Plan& plan, bool is_patched) {
  const bool is_capped = is_patched && patch_limit() < INT64_MAX;
  // Python has the estimate for stages, and for ATen's copies.
  if (!plan.program || !plan.program->is_addressed()) return is_capped && !plan.is_view();
  const Footprint footprint = plan.program->footprint();
  return footprint.intermediates > kUnaskedBytes ||
         (is_capped && footprint.intermediates + footprint.scratch > patch_limit());
}

}  // namespace fasteinsum
