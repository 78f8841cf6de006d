// Finds steps that can run slice by slice, so that what they pass on never leaves the cache.
#pragma once

#include <optional>

#include "cpu/processor.h"

namespace fasteinsum::cpu {

struct FusedSteps {
  struct Cut {
    int label;
    int64_t extent;  // 1 for all but the last cut
  };
  std::vector<Cut> cuts;
  std::vector<int> members;  // the nodes that are computed in slices
  std::vector<int> inputs;   // the nodes that they read whole
  bool cut_a_sum = false;    // the first member sums every cut label. Otherwise it keeps them all.

  int64_t count(const Tree& tree) const;
  // The members as a tree of their own, for a slice with this extent along the last cut.
  Tree slice(const Tree& tree, int64_t last_extent, const Processor& processor) const;
};

// Adds to `priced` the number of steps that it looked at.
std::optional<FusedSteps> find_fused_steps(const Tree& tree, int root, const Processor& processor,
                                           int64_t& priced);

}  // namespace fasteinsum::cpu
