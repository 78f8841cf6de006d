#include "cpu/machine.h"

#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#include <algorithm>

namespace fasteinsum::cpu {

Caches detect_caches() {
  Caches found = {0, 0, 0};
#if defined(__APPLE__)
  const auto read = [](const char* name) {
    int64_t value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
  };
  found = {read("hw.l1dcachesize"), read("hw.l2cachesize"), read("hw.l3cachesize")};
#elif defined(_SC_LEVEL1_DCACHE_SIZE)
  found = {sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE), sysconf(_SC_LEVEL3_CACHE_SIZE)};
#endif
  // Linux on Arm reports nothing, and a shared cache reports far more than one core can count on.
  const auto within = [](int64_t bytes, int64_t usual, int64_t most) {
    return bytes > 0 ? std::min(bytes, most) : usual;
  };
  return {within(found.l1, 32 << 10, 128 << 10), within(found.l2, 512 << 10, 2 << 20),
          within(found.l3, 8 << 20, 32 << 20)};
}

}  // namespace fasteinsum::cpu
