#include "platform/system.h"

#ifndef _WIN32  // which has windows.cpp

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <string>

namespace fasteinsum::platform {

void* map_pages(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  return start == MAP_FAILED ? nullptr : start;
}

void* map_huge_pages(size_t bytes, size_t headroom) {
  char* mapped = static_cast<char*>(map_pages(bytes + headroom + kHugePage));
  if (!mapped) return nullptr;
  const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  if (lead > 0) munmap(mapped, lead);
  munmap(mapped + lead + bytes + headroom, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(mapped + lead, bytes, MADV_HUGEPAGE);
  madvise(mapped + lead + bytes, headroom, MADV_NOHUGEPAGE);
#endif
  return mapped + lead;
}

void unmap_pages(void* start, size_t bytes) { munmap(start, bytes); }
void offer_pages(void* start, size_t bytes) { madvise(start, bytes, MADV_FREE); }
void discard_pages(void* start, size_t bytes) { madvise(start, bytes, MADV_DONTNEED); }

size_t address_space_limit() {
  rlim_t least = SIZE_MAX;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit; getrlimit(resource, &limit) == 0) least = std::min(least, limit.rlim_cur);
  }
  return least;
}

void trim_heap([[maybe_unused]] size_t least_growth) {
#ifdef __GLIBC__
  const auto resident_bytes = [] {
    size_t mapped = 0, resident = 0;
    std::ifstream("/proc/self/statm") >> mapped >> resident;
    return resident * sysconf(_SC_PAGESIZE);
  };
  static std::atomic<size_t> least = 0;  // since the last trim
  const size_t now = resident_bytes();
  least = std::min(least.load(), now);
  if (now > 0 && now - least < least_growth) return;
  malloc_trim(0);
  least = resident_bytes();
#endif
}

// The kernel refuses to read from a pipe into such memory, where a store of our own would end the process.
bool is_writable(void* address) {
  int ends[2];
  if (pipe(ends) != 0) return false;
  const bool has_stored = write(ends[1], address, 1) == 1 && read(ends[0], address, 1) == 1;
  for (int end : ends) close(end);
  return has_stored;
}

void on_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  pthread_atfork(before, in_parent, in_child);
}

// By the kernel's flags: see proc_pid_stat(5).
bool is_plain_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  unsigned flags = 0;
  std::sscanf(line.c_str() + line.rfind(')') + 1, " %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & kForkedWithoutExec;
}

void* find_symbol(const char* name, const void* neighbour) {
  if (!neighbour) return dlsym(RTLD_DEFAULT, name);
  Dl_info found;
  void* library = dladdr(neighbour, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  return library ? dlsym(library, name) : nullptr;
}

}  // namespace fasteinsum::platform
#endif
