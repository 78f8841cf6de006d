// The caches that both bindings share.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "engine/binding.h"
#include "engine/request.h"

namespace fasteinsum {

// A bounded, thread-safe cache that forgets the least recently used entry first.
template <class Value>
class Cache {
 public:
  using Shared = std::shared_ptr<const Value>;
  explicit Cache(size_t capacity) : capacity_(capacity) {}

  // `make` runs unlocked, since it may call Python. If it gives nullptr, nothing is kept.
  template <class Make>
  Shared get(const Key& key, const Make& make) {
    {
      const std::lock_guard lock(mutex);
      if (const auto found = index_.find(key.bytes()); found != index_.end()) {
        entries_.splice(entries_.begin(), entries_, found->second);
        return found->second->value;
      }
    }
    Shared value = make();
    const std::lock_guard lock(mutex);
    if (!value) return value;
    entries_.push_front({std::string(key.bytes()), value});
    if (!index_.emplace(entries_.front().key, entries_.begin()).second) entries_.pop_front();
    if (entries_.size() > capacity_) {
      index_.erase(entries_.back().key);
      entries_.pop_back();
    }
    return value;
  }

  size_t capacity() const { return capacity_; }
  size_t size() {
    const std::lock_guard lock(mutex);
    return entries_.size();
  }

  void clear() {
    const std::lock_guard lock(mutex);
    index_.clear();
    entries_.clear();
  }

  std::mutex mutex;  // public so that a fork can hold it

 private:
  struct Item {
    std::string key;
    Shared value;
  };
  size_t capacity_;
  std::list<Item> entries_;
  std::unordered_map<std::string_view, typename std::list<Item>::iterator> index_;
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
