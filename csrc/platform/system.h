// What the operating system does for us, apart from threads: pages, forks and libraries.
#pragma once

#include <cstddef>

namespace fasteinsum::platform {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kPageGranule = 64 << 10;  // a multiple of every small page size

// For a multiple of the granule. Null if the system refuses.
void* map_pages(size_t bytes);
// As far as it has them. The headroom follows in small pages, which take no memory until they are touched.
void* map_huge_pages(size_t bytes, size_t headroom = 0);
void unmap_pages(void* start, size_t bytes);
// Lets the system take the pages back whenever it needs them. They stay mapped.
void offer_pages(void* start, size_t bytes);
// The system takes them at once. They too stay mapped.
void discard_pages(void* start, size_t bytes);
// What `ulimit -v` and `-d` allow this process, or SIZE_MAX.
size_t address_space_limit();
// Returns the free space within the C library's heap to the system, if the process has grown by this much
// since it last did.
void trim_heap(size_t least_growth);

// Whether a store to this address would succeed.
bool is_writable(void* address);

// Any of the three may be null.
void on_fork(void (*before)(), void (*in_parent)(), void (*in_child)());
// Whether this process is a fork that has not run exec since.
bool is_plain_fork();

// In the library that holds `neighbour` or in one that it links. With no neighbour, in any global one.
void* find_symbol(const char* name, const void* neighbour = nullptr);

}  // namespace fasteinsum::platform
