// How many cores this process may keep busy.
#pragma once

#include <span>
#include <string>
#include <thread>

namespace fasteinsum::platform {

// Those that it may run on. On Apple silicon the performance cores alone, as torch counts them.
int count_cores();

// All that the machine has, with their hardware threads.
int count_processors();

// How many cores' worth of time a container's quota allows, rounded up. INT_MAX if it has none.
int cores_of_quota();
// The same from a folder like /sys/fs/cgroup, and a file like /proc/self/cgroup.
int read_cores_of_quota(const std::string& root, const std::string& membership);

// Then a thread that spins uses up time that work could have had.
inline bool is_throttled() {
  static const bool kIsThrottled = cores_of_quota() < count_cores();
  return kIsThrottled;
}

// While another library's threads spin, no core looks idle, and Linux wakes ours where the caller runs.
// `core` is where the caller ran the last time.
void keep_off_the_callers_core(std::span<std::thread> threads, int& core);

}  // namespace fasteinsum::platform
