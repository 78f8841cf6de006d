// The caches that both bindings share.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "engine/binding.h"
#include "engine/request.h"

namespace fasteinsum {

// A bounded, thread-safe cache that forgets the least recently used entry first, or a newcomer (see `get`).
template <class Value>
class Cache {
 public:
  using Shared = std::shared_ptr<const Value>;
  explicit Cache(size_t capacity) : capacity_(capacity) {}

  // `make` runs unlocked, since it may call Python. If it gives nullptr, nothing is kept.
  //
  // Forgetting an old value takes as long as making a cheap one, because its memory has left the processor's
  // caches. So one that `may_be_fleeting` is kept only briefly, until it is asked for a second time.
  template <class Make>
  Shared get(const Key& key, const Make& make, bool may_be_fleeting = false) {
    const Hashed wanted = {key.bytes(), std::hash<std::string_view>()(key.bytes())};
    {
      const std::lock_guard lock(mutex);
      if (const auto found = index_.find(wanted); found != index_.end()) {
        const auto item = found->second;
        kept_.splice(kept_.begin(), std::exchange(item->is_newcomer, false) ? newcomers_ : kept_, item);
        trim(kept_, capacity_);
        return item->value;
      }
    }
    Shared value = make();
    const std::lock_guard lock(mutex);
    if (!value) return value;
    const uint32_t mark = wanted.hash >> 32;
    const bool is_newcomer =
        may_be_fleeting && std::exchange(seen_[wanted.hash % seen_.size()], mark) != mark;
    Items& items = is_newcomer ? newcomers_ : kept_;
    items.push_front({std::string(wanted.bytes), wanted.hash, value, is_newcomer});
    if (!index_.emplace(Hashed{items.front().key, wanted.hash}, items.begin()).second) items.pop_front();
    trim(items, is_newcomer ? kMostNewcomers : capacity_);
    return value;
  }

  size_t capacity() const { return capacity_; }
  size_t size() {
    const std::lock_guard lock(mutex);
    return std::min(index_.size(), capacity_);
  }

  void clear() {
    const std::lock_guard lock(mutex);
    index_.clear();
    kept_.clear();
    newcomers_.clear();
    seen_ = {};
  }

  std::mutex mutex;  // public so that a fork can hold it

 private:
  static constexpr size_t kMostNewcomers = 16;

  struct Item {
    std::string key;
    size_t hash;
    Shared value;
    bool is_newcomer;
  };
  using Items = std::list<Item>;
  struct Hashed {
    std::string_view bytes;
    size_t hash;

    bool operator==(const Hashed& other) const { return hash == other.hash && bytes == other.bytes; }
  };
  struct HashOf {
    size_t operator()(const Hashed& key) const noexcept { return key.hash; }
  };

  void trim(Items& items, size_t most) {
    if (items.size() <= most) return;
    index_.erase({items.back().key, items.back().hash});
    items.pop_back();
  }

  size_t capacity_;
  Items kept_, newcomers_;
  std::unordered_map<Hashed, typename Items::iterator, HashOf> index_;
  std::array<uint32_t, 8192> seen_ = {};  // by hash, a mark of the last newcomer
};

struct Caches {
  Cache<Expression> expressions{1024};
  Cache<Advice> advice{1024};
  Cache<Plan> calls{2048};
  Cache<Plan> parts{2048};  // of stages and gradients
  // Of the calls that have run. A plan's first run is the miss.
  std::atomic<int64_t> hits = 0, misses = 0;
};

Caches& caches();

// Forgets every plan, and returns spare memory to the system.
void clear_caches();

}  // namespace fasteinsum
