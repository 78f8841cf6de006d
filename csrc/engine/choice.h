// Whether a product is taken from its original. That follows from its shapes, strides and dtypes alone, so a
// call gives the same bits every time.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

namespace fasteinsum {

// A call that is passed on must cost next to nothing, so each thread remembers such calls by a hash alone.
// Two products with one hash would both be passed on, and both would still be right.
class Decision {
 public:
  void depend_on(uint64_t word) {
    hash_ = (hash_ ^ word) * 0x9e3779b97f4a7c15;
    hash_ ^= hash_ >> 32;
  }
  void depend_on(int type, std::span<const int64_t> sizes, const int64_t* strides) {
    depend_on(sizes.size() << 16 | type);
    for (size_t axis = 0; axis < sizes.size(); ++axis)
      depend_on(sizes[axis] ^ std::rotl<uint64_t>(strides[axis], 32));
  }

  bool was_passed_on() {
    constexpr int kSlotBits = 9;
    thread_local uint64_t slots[1 << kSlotBits] = {};
    slot_ = slots + (hash_ >> (64 - kSlotBits));
    return *slot_ == hash_;
  }

  // Each returns whether the call is still ours, and otherwise remembers that it is not.
  bool allow(double most_cycles) { return (most_cycles_ = most_cycles) > 0 || pass_on(); }
  bool settle(double cycles_of_plan) const { return cycles_of_plan <= most_cycles_ || pass_on(); }

  double most_cycles() const { return most_cycles_; }

 private:
  bool pass_on() const {
    if (slot_) *slot_ = hash_;
    return false;
  }

  uint64_t hash_ = 0;
  uint64_t* slot_ = nullptr;
  double most_cycles_ = INFINITY;  // of our program, on all its threads together
};

}  // namespace fasteinsum
