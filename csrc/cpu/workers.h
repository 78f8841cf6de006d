// Sharing tasks among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace fasteinsum::cpu {

// Calls work(begin, end, context) on disjoint ranges that cover [0, workers), at the same time.
using Pool = void (*)(int workers, void (*work)(int64_t, int64_t, void*), void* context);

// Calls body(worker, begin, end) on `grains` ranges that cover [0, tasks). Each worker starts with the
// same grain on every call, which keeps its data in its cache, and then takes whichever are left.
template <class Body>
void share(Pool pool, int64_t tasks, int workers, int64_t grains, const Body& body) {
  if (workers <= 1) return body(0, 0, tasks);
  grains = std::min(grains, tasks);
  std::atomic<int64_t> next = workers;
  auto work = [&](int64_t worker) {
    const auto start = [&](int64_t grain) {
      return tasks / grains * grain + std::min(grain, tasks % grains);
    };
    for (int64_t grain = worker; grain < grains; grain = next++) body(worker, start(grain), start(grain + 1));
  };
  pool(
      workers,
      [](int64_t begin, int64_t end, void* context) {
        for (int64_t worker = begin; worker < end; ++worker) (*static_cast<decltype(work)*>(context))(worker);
      },
      &work);
}

}  // namespace fasteinsum::cpu
