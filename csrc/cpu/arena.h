// Places intermediates in one block of memory, reusing the space of dead ones.
#pragma once

#include <algorithm>
#include <map>

#include "cpu/machine.h"
#include "step/dims.h"

namespace fasteinsum::cpu {

class Arena {
 public:
  // The lowest offset with room.
  int64_t take(int64_t bytes) {
    bytes = round_up(bytes, kLineBytes);
    int64_t offset = 0;
    for (const auto& [start, size] : taken_) {
      if (start - offset >= bytes) break;
      offset = start + size;
    }
    taken_[offset] = bytes;
    size_ = std::max(size_, offset + bytes);
    return offset;
  }
  void release(int64_t offset) { taken_.erase(offset); }
  int64_t size() const { return size_; }

 private:
  std::map<int64_t, int64_t> taken_;
  int64_t size_ = 0;
};

}  // namespace fasteinsum::cpu
