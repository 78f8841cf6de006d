#include "engine/caches.h"

#include "cpu/scratch.h"
#include "engine/pages.h"
#include "platform/system.h"

namespace fasteinsum {
namespace {

template <class Action>
void for_each_cache(const Action& action) {
  Caches& all = caches();
  action(all.expressions);
  action(all.advice);
  action(all.calls);
  action(all.parts);
}

}  // namespace

Caches& caches() {
  // Never destroyed: other threads may still be running when the process exits.
  static Caches* const all = [] {
    // A child must not inherit a lock that a thread of its parent held.
    const auto lock = [] { for_each_cache([](auto& cache) { cache.mutex.lock(); }); };
    const auto unlock = [] { for_each_cache([](auto& cache) { cache.mutex.unlock(); }); };
    platform::on_fork(lock, unlock, unlock);
    return new Caches;
  }();
  return *all;
}

void clear_caches() {
  for_each_cache([](auto& cache) { cache.clear(); });
  caches().hits = caches().misses = 0;
  release_spare_pages();
  cpu::Scratch::release_all();
}

}  // namespace fasteinsum
