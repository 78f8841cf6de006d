// system.h on Windows.
#ifdef _WIN32
#include "platform/system.h"

#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
// It needs the one above.
#include <psapi.h>

#include <cstdint>

// Files are compiled as one, and others use these words.
#undef far
#undef near

namespace fasteinsum::platform {

void* map_pages(size_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}
void* map_huge_pages(size_t bytes, size_t headroom) {
  return map_pages(bytes + headroom);  // huge ones would take a privilege
}
void unmap_pages(void* start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }
void offer_pages(void* start, size_t bytes) { VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE); }
void discard_pages(void* start, size_t bytes) {
  offer_pages(start, bytes);
  VirtualUnlock(start, bytes);  // which takes pages that are not locked out of the working set
}
size_t address_space_limit() { return SIZE_MAX; }
void trim_heap(size_t) {}

bool is_writable(void* address) {
  constexpr DWORD kWritable =
      PAGE_READWRITE | PAGE_WRITECOPY | PAGE_EXECUTE_READWRITE | PAGE_EXECUTE_WRITECOPY;
  MEMORY_BASIC_INFORMATION page;
  return VirtualQuery(address, &page, sizeof page) && (page.Protect & kWritable);
}

void on_fork(void (*)(), void (*)(), void (*)()) {}
bool is_plain_fork() { return false; }

// Windows does not search the libraries that one links, so this asks every library in the order of loading.
void* find_symbol(const char* name, const void*) {
  HMODULE libraries[1024];
  DWORD bytes = 0;
  if (!EnumProcessModules(GetCurrentProcess(), libraries, sizeof libraries, &bytes)) return nullptr;
  for (size_t i = 0; i < bytes / sizeof(HMODULE) && i < sizeof libraries / sizeof(HMODULE); ++i) {
    if (const FARPROC found = GetProcAddress(libraries[i], name)) return reinterpret_cast<void*>(found);
  }
  return nullptr;
}

}  // namespace fasteinsum::platform
#endif
