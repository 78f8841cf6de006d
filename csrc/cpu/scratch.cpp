#include "cpu/scratch.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <atomic>
#include <list>
#include <mutex>

#include "core/dims.h"
#include "cpu/machine.h"
#include "platform/system.h"

namespace fasteinsum::cpu {
namespace {

std::atomic<int64_t> mapped_bytes = 0;
// Of the steps' blocks, the bytes that may be in memory and that the system cannot take back.
std::atomic<int64_t> firm_bytes = 0;

// The head of a mapping, and not of a heap block, since free() need not return memory to the system.
struct alignas(kLineBytes) Block {
  int64_t capacity;
  int64_t firm = 0;    // its part of firm_bytes
  int64_t needed = 0;  // the most that a recent use has asked for

  static Block* map(int64_t bytes) {
    const int64_t size = round_up(bytes + sizeof(Block), platform::kPageGranule);
    void* start = platform::map_pages(size);
    if (!start) throw OutOfMemory("einsum: the system refused memory for a step");
    mapped_bytes += size;
    return new (start) Block{size - int64_t(sizeof(Block))};
  }
  static void unmap(Block* block) {
    if (!block) return;
    const int64_t size = block->capacity + sizeof(Block);
    block->expose(block->capacity);
    firm_bytes -= block->firm;
    platform::unmap_pages(block, size);
    mapped_bytes -= size;
  }
  // The system may take the pages after these bytes, until they are written again.
  void offer_all_but(int64_t bytes) {
    if (firm <= bytes) return;
    const int64_t size = capacity + sizeof(Block),
                  kept = round_up(bytes + sizeof(Block), platform::kPageGranule);
    if (kept < size) platform::offer_pages(reinterpret_cast<char*>(this) + kept, size - kept);
    firm_bytes -= std::exchange(firm, bytes) - bytes;
  }
  char* expose([[maybe_unused]] int64_t bytes) {
    char* data = reinterpret_cast<char*>(this + 1);
#ifdef __SANITIZE_ADDRESS__
    ASAN_POISON_MEMORY_REGION(data, capacity);
    ASAN_UNPOISON_MEMORY_REGION(data, bytes);
#endif
    return data;
  }
};

// One thread's idle blocks.
struct Shelf {
  std::atomic<Block*> blocks[Scratch::kUses] = {};
  std::atomic<bool> is_vacant = false;  // its thread has ended

  void clear() {
    for (auto& block : blocks) Block::unmap(block.exchange(nullptr));
  }
};

struct Shelves {
  std::mutex mutex;
  std::list<Shelf> all;  // not in the threads' own storage, which a fork takes away
};

Shelves& shelves() {
  // Never destroyed: other threads may still be running when the process exits.
  static Shelves* const instance = [] {
    const auto unlock = [] { shelves().mutex.unlock(); };
    platform::on_fork([] { shelves().mutex.lock(); }, unlock, unlock);
    return new Shelves;
  }();
  return *instance;
}

Shelf& own_shelf() {
  thread_local const struct Owner {
    std::list<Shelf>::iterator shelf;
    Owner() {
      const std::lock_guard lock(shelves().mutex);
      std::list<Shelf>& all = shelves().all;
      shelf = ranges::find_if(all, [](const Shelf& other) { return other.is_vacant.load(); });
      if (shelf == all.end()) shelf = all.emplace(all.end());
      shelf->is_vacant = false;
    }
    // Without the lock: a fork holds that while OpenBLAS waits for its threads to end, which may have run our
    // work.
    ~Owner() {
      shelf->clear();
      shelf->is_vacant = true;
    }
  } owner;
  return *owner.shelf;
}

// Keeps those for which `tend` returns true.
template <class Tend>
void tend_idle_blocks(const Tend& tend) {
  const std::unique_lock lock(shelves().mutex, std::try_to_lock);
  if (!lock) return;  // another thread is at it
  for (Shelf& shelf : shelves().all) {
    for (auto& place : shelf.blocks) {
      Block* const block = place.exchange(nullptr);
      if (block) Block::unmap(tend(*block) ? place.exchange(block) : block);
    }
  }
}

// Each step keeps to the limit, but one may leave large blocks on a few threads, and the next one small
// blocks on many.
void count_as_firm(Block& block, int64_t bytes) {
  const bool grows = bytes > block.firm;
  if (grows) firm_bytes += bytes - std::exchange(block.firm, bytes);
  if (firm_bytes <= kMostScratch) return;
  block.offer_all_but(bytes);
  if (!grows) return;
  tend_idle_blocks([](Block& idle) {
    idle.offer_all_but(0);
    return true;
  });
}

}  // namespace

char* Scratch::borrow(int64_t bytes) const {
  Block* block = own_shelf().blocks[use_].exchange(nullptr);
  if (!block || block->capacity < bytes) {
    Block::unmap(block);
    block = Block::map(bytes);
  }
  if (use_ == Packing || use_ == PartialSums) count_as_firm(*block, bytes);
  block->needed = std::max(block->needed, bytes);
  return block->expose(bytes);
}

void Scratch::give_back() const {
  Block::unmap(own_shelf().blocks[use_].exchange(reinterpret_cast<Block*>(data_) - 1));
}

int64_t Scratch::total_bytes() { return mapped_bytes; }

void Scratch::release_unneeded() {
  tend_idle_blocks([](Block& idle) {
    return 2 * round_up(std::exchange(idle.needed, 0), platform::kPageGranule) > idle.capacity;
  });
}

void Scratch::release_all() {
  const std::lock_guard lock(shelves().mutex);
  for (Shelf& shelf : shelves().all) shelf.clear();
}

}  // namespace fasteinsum::cpu
