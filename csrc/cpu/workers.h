// Sharing tasks among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <numeric>
#include <vector>

#include "core/containers.h"
#include "platform/float_state.h"
#include "platform/threads.h"

namespace fasteinsum::cpu {

using platform::Pool;

constexpr int64_t start_of(int64_t grain, int64_t tasks, int64_t grains) {
  return tasks / grains * grain + std::min(grain, tasks % grains);
}

// Calls body(worker, begin, end) on `grains` ranges that cover [0, tasks). Each worker starts with the
// same grain on every call, which keeps its data in its cache, and then takes whichever are left.
template <class Body>
void share(Pool pool, int64_t tasks, int workers, int64_t grains, const Body& body) {
  if (workers <= 1) return body(0, 0, tasks);
  grains = std::min(grains, tasks);
  std::atomic<int64_t> next = workers;
  platform::SharedFloatState floats;
  auto work = [&](int64_t worker) {
    const platform::SharedFloatState::Adoption adopted(floats);
    for (int64_t grain = worker; grain < grains; grain = next++)
      body(worker, start_of(grain, tasks, grains), start_of(grain + 1, tasks, grains));
  };
  pool(
      workers,
      [](int64_t begin, int64_t end, void* context) {
        for (int64_t worker = begin; worker < end; ++worker) (*static_cast<decltype(work)*>(context))(worker);
      },
      &work);
}

// The part of the work that `share` gives to its busiest worker, if all are equally fast.
template <class Weight>
double busiest_part(int64_t tasks, int workers, int64_t grains, const Weight& weight) {
  if (workers <= 1) return 1;
  constexpr int64_t kMostSampled = 1 << 16;  // among more tasks, single ones do not matter
  tasks = std::min(tasks, kMostSampled);
  grains = std::min(grains, tasks);
  std::vector<double> loads(workers);
  for (int64_t grain = 0; grain < grains; ++grain) {
    double& load = *ranges::min_element(loads);
    for (int64_t task = start_of(grain, tasks, grains); task < start_of(grain + 1, tasks, grains); ++task)
      load += weight(task);
  }
  return ranges::max(loads) / std::accumulate(loads.begin(), loads.end(), 0.0);
}

}  // namespace fasteinsum::cpu
