// What both bindings need to decide whether a product is worth taking from its original.
#pragma once

#include <algorithm>
#include <bit>
#include <span>

#include "engine/host.h"

namespace fasteinsum {

constexpr double kLeastGain = 1.3;

// How long a caller waits for this many cycles of work.
inline double waited(double cycles, int threads) {
  return cycles / host_machine().with_threads(threads).workers_for(cycles);
}

// A call that is passed on must cost next to nothing, so each thread remembers its decisions by a hash alone.
// Two products with one hash would share a decision, and both would still be right.
class Decision {
 public:
  void depend_on(uint64_t word) {
    hash_ = (hash_ ^ word) * 0x9e3779b97f4a7c15;
    hash_ ^= hash_ >> 32;
  }
  void depend_on(int type, std::span<const int64_t> sizes, const int64_t* strides) {
    depend_on(sizes.size() << 8 | type);
    for (size_t axis = 0; axis < sizes.size(); ++axis)
      depend_on(sizes[axis] ^ std::rotl<uint64_t>(strides[axis], 32));
  }

  std::optional<bool> recall() const {
    const uint64_t found = slot();
    return (found | 1) == (hash_ | 1) ? std::optional<bool>(found & 1) : std::nullopt;
  }
  bool remember(bool takes) const {
    slot() = (hash_ & ~uint64_t(1)) | takes;
    return takes;
  }

 private:
  uint64_t& slot() const {
    constexpr int kSlotBits = 9;
    thread_local uint64_t slots[1 << kSlotBits] = {};  // a hash, with the decision as its lowest bit
    return slots[hash_ >> (64 - kSlotBits)];
  }

  uint64_t hash_ = 0;
};

}  // namespace fasteinsum
