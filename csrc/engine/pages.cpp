#include "engine/pages.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/dims.h"
#include "cpu/scratch.h"
#include "platform/system.h"

namespace fasteinsum {
namespace {

constexpr size_t kMostSpareBytes = 256 << 20;
// These two count against the 64 MiB that the docs promise. The first is for the newest spare blocks, and the
// system may take back all the others. The second is for the ends of blocks that are larger than their users
// need, which a program may keep for good.
constexpr size_t kMostFirmBytes = 8 << 20, kMostSlackBytes = 4 << 20;
// An offer interrupts every thread, and slows the next write to each page. So more stays firm while the
// scratch memory and the running call leave room for that.
constexpr size_t kMostFirmBytesWithRoom = 32 << 20;
constexpr int64_t kLittleScratch = 16 << 20, kLittleCall = 8 << 20;
// One call's scratch memory should not slow all later results. This many offers cost about as much as mapping
// it again.
constexpr int kOffersBetweenReleases = 16;

thread_local bool reuse_is_paused = false;

struct Block {
  void* start;
  size_t bytes;
  size_t held;  // the first bytes, which may be in memory
  bool reusable;
  bool is_firm = true;  // as a spare one, it has not been offered to the system
  size_t slack = 0;     // while in use, the bytes at its end that hold memory for nothing
};

// Under a limit, spare pages could make some other allocation of the process fail, so they get a sliver of
// it. With none at all, a result would fault on every call where glibc's does not.
size_t most_spare_bytes() {
  constexpr size_t kShareOfLimit = 128;
  return std::min(kMostSpareBytes, platform::address_space_limit() / kShareOfLimit);
}

// Its start is null if the system refuses.
Block map_block(size_t bytes, size_t headroom = 0) {
  return {platform::map_huge_pages(bytes, headroom), bytes + headroom, bytes, !reuse_is_paused};
}

class PagePool {
 public:
  // Never destroyed, since tensors may outlive every static object.
  static PagePool& instance() {
    static PagePool* const pool = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      platform::on_fork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new PagePool;
    }();
    return *pool;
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
      return block.bytes >= bytes && block.held <= bytes + bytes / 4;
    };
    const auto found = reuse_is_paused ? spare_.rend() : std::find_if(spare_.rbegin(), spare_.rend(), fits);
    // A block too large to keep suggests that memory is tight.
    if (bytes > kMostSpareBytes) trim_to(0);
    Block block;
    if (found == spare_.rend()) {
      block = map_or_throw(bytes, headroom_for(bytes));
    } else {
      block = *found;
      spare_bytes_ -= block.bytes;
      spare_.erase(std::next(found).base());
      const size_t unneeded = block.held - std::min(block.held, bytes);
      block.slack = slack_bytes_ + unneeded <= kMostSlackBytes ? unneeded : 0;
      if (block.slack < unneeded) platform::discard_pages(static_cast<char*>(block.start) + bytes, unneeded);
      block.held = bytes + block.slack;
    }
    slack_bytes_ += block.slack;
    return in_use_.emplace(block.start, block).first->first;
  }

  void give_back(void* start) {
    const std::lock_guard lock(mutex_);
    const Block block = in_use_.extract(start).mapped();
    slack_bytes_ -= block.slack;
    const size_t most = most_spare_bytes();
    if (!block.reusable || block.bytes > most) return void(platform::unmap_pages(block.start, block.bytes));
    trim_to(most - block.bytes);
    spare_.push_back({block.start, block.bytes, block.held, block.reusable});
    spare_bytes_ += block.bytes;
    const bool has_room = cpu::Scratch::total_bytes() <= kLittleScratch;
    offer_all_but(has_room ? kMostFirmBytesWithRoom : kMostFirmBytes);
    const bool lacked_room = !has_room && block.held > kMostFirmBytes && block.held <= kMostFirmBytesWithRoom;
    if (lacked_room && ++offers_for_room_ % kOffersBetweenReleases == 0) cpu::Scratch::release_unneeded();
  }

  void make_room() {
    const std::lock_guard lock(mutex_);
    offer_all_but(kMostFirmBytes);
  }

 private:
  // So that a block serves again where results grow from call to call.
  size_t headroom_for(size_t bytes) const {
    const bool has_room = !reuse_is_paused && most_spare_bytes() == kMostSpareBytes;
    return has_room ? std::min(bytes / 4, kMostSpareBytes - std::min(bytes, kMostSpareBytes)) /
                          platform::kPageGranule * platform::kPageGranule
                    : 0;
  }

  Block map_or_throw(size_t bytes, size_t headroom) {
    if (const Block block = map_block(bytes, headroom); block.start) return block;
    trim_to(0);
    if (const Block block = map_block(bytes); block.start) return block;
    throw OutOfMemory(
        "einsum: cannot allocate " + std::to_string(bytes >> 20) +
        " MiB. If that is the result, it is too large; if not, pass memory_limit= or a better path");
  }

  void offer_all_but(size_t newest_bytes) {
    size_t firm_bytes = 0;
    for (auto block = spare_.rbegin(); block != spare_.rend(); ++block) {
      if (!block->is_firm) continue;
      block->is_firm = firm_bytes + block->held <= newest_bytes;
      if (block->is_firm)
        firm_bytes += block->held;
      else
        platform::offer_pages(block->start, block->held);
    }
  }

  void trim_to(size_t bytes) {
    while (spare_bytes_ > bytes) {
      platform::unmap_pages(spare_.front().start, spare_.front().bytes);
      spare_bytes_ -= spare_.front().bytes;
      spare_.erase(spare_.begin());
    }
  }

  std::mutex mutex_;
  std::unordered_map<void*, Block> in_use_;
  std::vector<Block> spare_;  // oldest first
  size_t spare_bytes_ = 0, slack_bytes_ = 0, offers_for_room_ = 0;
};

}  // namespace

void* take_pages(size_t bytes) { return PagePool::instance().take(round_up(bytes, platform::kPageGranule)); }
void give_back_pages(void* start) { PagePool::instance().give_back(start); }
size_t size_of_pages(void* start) { return PagePool::instance().size_of(start); }

void make_room_for(int64_t bytes) {
  if (bytes > kLittleCall || cpu::Scratch::total_bytes() > kLittleScratch) PagePool::instance().make_room();
}

void release_spare_pages() { PagePool::instance().release_spare(); }

void note_new_plan() {
  // A trim takes longer than many small calls, and those leave little behind.
  constexpr int kPlansBetweenTrims = 256;
  constexpr std::chrono::milliseconds kTimeBetweenTrims(25);
  constexpr size_t kGrowthWorthATrim = 32 << 20;  // since the program then faults on its tensors' pages anew
  static std::atomic<int64_t> plans = 0;
  static std::atomic<std::chrono::steady_clock::time_point> next;
  if (++plans % kPlansBetweenTrims != 0 || std::chrono::steady_clock::now() < next.load()) return;
  platform::trim_heap(kGrowthWorthATrim);
  next = std::chrono::steady_clock::now() + kTimeBetweenTrims;
}

WithoutSparePages::WithoutSparePages() : before_(std::exchange(reuse_is_paused, true)) {}
WithoutSparePages::~WithoutSparePages() { reuse_is_paused = before_; }

}  // namespace fasteinsum
