// Tells which plans may need more memory than a caller would expect. Python then decides on their slices.
#pragma once

#include "core/plan.h"

namespace fasteinsum {

// A call may take this much beyond what the original would. The rest of the 64 MiB that the docs promise is
// for scratch memory, and for pages that are rounded up.
constexpr int64_t kUnaskedBytes = 40 << 20;

// What patch(memory_limit=) has set, or INT64_MAX.
int64_t patch_limit();
void set_patch_limit(int64_t bytes);

bool may_need_slices(const Plan& plan, bool is_patched);

}  // namespace fasteinsum
