#include "device/pages.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "core/dims.h"

namespace fasteinsum {
namespace {

constexpr size_t kGranule = 64 << 10;  // a multiple of every small page size
constexpr size_t kTinyBytes = 1024;    // glibc's per-thread cache holds these
constexpr size_t kMostSpareBytes = 256 << 20;
// glibc keeps freed blocks up to this size too. Larger ones the system may take back whenever it needs to.
constexpr size_t kLargestFirmBlock = 32 << 20;

thread_local bool reuse_is_paused = false;

struct Block {
  void* start;
  size_t bytes;
  bool reusable;
};

Block map_block(size_t bytes) {
  char* mapped = static_cast<char*>(
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0));
  TORCH_CHECK_WITH(OutOfMemoryError, mapped != MAP_FAILED, "the system refused ", bytes, " bytes");
  const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  if (lead > 0) munmap(mapped, lead);
  munmap(mapped + lead + bytes, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(mapped + lead, bytes, MADV_HUGEPAGE);
#endif
  return {mapped + lead, bytes, !reuse_is_paused && bytes <= kMostSpareBytes};
}

class PageAllocator final : public c10::Allocator {
 public:
  // Never destroyed, since tensors may outlive every static object.
  static PageAllocator& instance() {
    static PageAllocator* const allocator = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new PageAllocator;
    }();
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kHugePage) return c10::GetCPUAllocator()->allocate(bytes);  // a tensor that was resized
    void* start = take_pages(bytes);
    c10::profiledCPUMemoryReporter().New(start, bytes);
    const auto free = [](void* freed) {
      c10::profiledCPUMemoryReporter().Delete(freed);
      instance().give_back(freed);
    };
    return {start, start, free, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void release_spare() {
    const std::lock_guard lock(mutex_);
    trim_to(0);
  }

  size_t size_of(void* start) {
    const std::lock_guard lock(mutex_);
    return in_use_.at(start).bytes;
  }

  void* take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    // The most recently freed block is the likeliest to be in cache.
    const auto fits = [&](const Block& block) {
      return block.bytes >= bytes && block.bytes <= bytes + bytes / 4;
    };
    const auto found = reuse_is_paused ? spare_.rend() : std::find_if(spare_.rbegin(), spare_.rend(), fits);
    // A block too large to keep suggests that memory is tight.
    if (bytes > kMostSpareBytes) trim_to(0);
    const Block block = found == spare_.rend() ? map_block(bytes) : *found;
    if (found != spare_.rend()) spare_bytes_ -= block.bytes, spare_.erase(std::next(found).base());
    return in_use_.emplace(block.start, block).first->first;
  }

  void give_back(void* start) {
    const std::lock_guard lock(mutex_);
    const Block block = in_use_.extract(start).mapped();
    if (!block.reusable) return void(munmap(block.start, block.bytes));
    if (block.bytes > kLargestFirmBlock) madvise(block.start, block.bytes, MADV_FREE);
    trim_to(kMostSpareBytes - block.bytes);
    spare_.push_back(block);
    spare_bytes_ += block.bytes;
  }

 private:
  void trim_to(size_t bytes) {
    while (spare_bytes_ > bytes) {
      munmap(spare_.front().start, spare_.front().bytes);
      spare_bytes_ -= spare_.front().bytes;
      spare_.erase(spare_.begin());
    }
  }

  std::mutex mutex_;
  std::unordered_map<void*, Block> in_use_;
  std::vector<Block> spare_;  // oldest first
  size_t spare_bytes_ = 0;
};

// torch's own aligns to a cache line, which takes a tenth of a tiny call.
struct TinyAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* start =
        bytes > 0 && bytes <= kTinyBytes && !c10::memoryProfilingEnabled() ? std::malloc(bytes) : nullptr;
    return start ? c10::DataPtr(start, start, std::free, c10::kCPU) : c10::GetCPUAllocator()->allocate(bytes);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

c10::Allocator* allocator_for(size_t bytes) {
  static c10::Allocator* const tiny = new TinyAllocator;
  if (bytes <= kTinyBytes) return tiny;
  return bytes < kHugePage ? c10::GetCPUAllocator() : &PageAllocator::instance();
}

void* take_pages(size_t bytes) { return PageAllocator::instance().take(round_up(bytes, kGranule)); }
void give_back_pages(void* start) { PageAllocator::instance().give_back(start); }
size_t size_of_pages(void* start) { return PageAllocator::instance().size_of(start); }

void release_spare_pages() { PageAllocator::instance().release_spare(); }

bool pause_page_reuse(bool paused) { return std::exchange(reuse_is_paused, paused); }

}  // namespace fasteinsum
