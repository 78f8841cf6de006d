// Places intermediates in one block of memory, reusing the space of dead ones.
#pragma once

#include <algorithm>
#include <map>
#include <set>

#include "core/dims.h"

namespace fasteinsum {

class Arena {
 public:
  // The offset of the smallest gap with room.
  int64_t take(int64_t bytes) {
    bytes = round_up(bytes, kAlignment);
    const auto [room, offset] = *by_size_.lower_bound({bytes, 0});
    remove(offset);
    if (room > bytes) insert(offset + bytes, room - bytes);
    size_ = std::max(size_, offset + bytes);
    return offset;
  }

  void release(int64_t offset, int64_t bytes) {
    bytes = round_up(bytes, kAlignment);
    if (gaps_.contains(offset + bytes)) bytes += remove(offset + bytes);
    if (auto before = gaps_.lower_bound(offset); before != gaps_.begin()) {
      const auto [start, room] = *--before;
      if (start + room == offset) bytes += remove(offset = start);
    }
    insert(offset, bytes);
  }

  int64_t size() const { return size_; }

 private:
  static constexpr int64_t kAlignment = 64;

  void insert(int64_t offset, int64_t bytes) {
    gaps_[offset] = bytes;
    by_size_.insert({bytes, offset});
  }
  int64_t remove(int64_t offset) {
    const int64_t bytes = gaps_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  std::map<int64_t, int64_t> gaps_ = {{0, INT64_MAX}};
  std::set<std::pair<int64_t, int64_t>> by_size_ = {{INT64_MAX, 0}};
  int64_t size_ = 0;
};

}  // namespace fasteinsum
