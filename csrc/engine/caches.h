// The caches that both bindings share.
#pragma once

#include "engine/binding.h"
#include "engine/cache.h"

namespace fasteinsum {

struct Caches {
  Cache<Expression> expressions{1024};
  Cache<Advice> advice{1024};
  Cache<Plan> calls{2048};
  Cache<Plan> parts{2048};  // of stages and gradients
  // Of the calls that have run. A plan's first run is the miss.
  std::atomic<int64_t> hits = 0, misses = 0;
};

Caches& caches();

// Forgets every plan, and returns spare memory to the system.
void clear_caches();

}  // namespace fasteinsum
