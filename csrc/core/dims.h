// The dimension record: a size, and a stride in each of the three tensors of a step.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <stdexcept>
#include <utility>

#include "core/containers.h"

namespace fasteinsum {

// A call that is wrong, or past a limit. Python sees it as EinsumError.
struct __attribute__((visibility("default"))) Mistake : std::runtime_error {
  using runtime_error::runtime_error;
};

// The system has refused memory. Each binding raises its own library's error for it.
struct __attribute__((visibility("default"))) OutOfMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

enum Side { kLeft, kRight, kResult };
constexpr Side kSides[] = {kLeft, kRight, kResult};
using Offsets = std::array<int64_t, 3>;

// A stride of 0 means that the tensor lacks the dimension, so the strides give its role:
//
//            left  right  result
//   batch     x      x      x
//   row       x             x
//   column           x      x
//   summed    x      x
struct Dim {
  int64_t size;
  Offsets stride;
  int64_t addend_stride = 0;  // in a fourth tensor, if the step has one

  bool operator==(const Dim&) const = default;
  bool in(Side side) const { return stride[side] != 0; }
  int64_t distance(Side side) const { return std::abs(stride[side]); }  // an array's may be negative
  bool is_summed() const { return !in(kResult); }
  bool is_kept() const { return in(kResult); }
  bool is_row() const { return is_kept() && in(kLeft) && !in(kRight); }
  bool is_column() const { return is_kept() && !in(kLeft) && in(kRight); }
  bool is_batch() const { return is_kept() && in(kLeft) == in(kRight); }
};

// Innermost dimension first. It lives on the stack because planning a new shape has a budget of
// a few microseconds. Every size is at least 2, so a step that fits in int64_t fits here.
class Dims {
 public:
  static constexpr int kCapacity = 64;

  Dims() {}
  Dims(const Dims& other) { *this = other; }
  Dims& operator=(const Dims& other) {
    count_ = other.count_;
    for (int i = 0; i < count_; ++i) items_[i] = other.items_[i];
    return *this;
  }

  void push_back(const Dim& dim) {
    if (count_ == kCapacity) throw Mistake("a step has more than 64 dimensions");
    items_[count_++] = dim;
  }
  void erase(int index) {
    std::copy(begin() + index + 1, end(), begin() + index);
    --count_;
  }
  int size() const { return count_; }
  bool empty() const { return count_ == 0; }
  Dim& operator[](int index) { return items_[index]; }
  const Dim& operator[](int index) const { return items_[index]; }
  Dim* data() { return items_; }
  const Dim* data() const { return items_; }
  Dim* begin() { return items_; }
  Dim* end() { return items_ + count_; }
  const Dim* begin() const { return items_; }
  const Dim* end() const { return items_ + count_; }

 private:
  int count_ = 0;
  union {  // which leaves them uninitialised
    Dim items_[kCapacity];
  };
};

using DimSpan = std::span<const Dim>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// The size of the equal pieces, each a multiple of `multiple`, that cut `size` into the fewest
// pieces of about `limit` at most.
constexpr int64_t even_piece(int64_t size, int64_t limit, int64_t multiple = 1) {
  if (size <= limit) return size;
  return std::min(size, round_up(ceil_div(size, ceil_div(size, limit)), multiple));
}

// Pricing calls these three all the time.
[[gnu::always_inline]] inline Dims select(DimSpan dims, bool (Dim::*has_role)() const) {
  Dims chosen;
  for (const Dim& dim : dims) {
    if ((dim.*has_role)()) chosen.push_back(dim);
  }
  return chosen;
}

// The product of the sizes.
[[gnu::always_inline]] inline int64_t volume(DimSpan dims) {
  int64_t count = 1;
  for (const Dim& dim : dims) count *= dim.size;
  return count;
}

// How many elements of one tensor the dimensions address.
[[gnu::always_inline]] inline int64_t footprint(DimSpan dims, Side side) {
  int64_t count = 1;
  for (const Dim& dim : dims) count *= dim.in(side) ? dim.size : 1;
  return count;
}

// The distance from one tensor's first element to just past its last.
int64_t span_of(DimSpan dims, Side side);
bool has_negative_stride(DimSpan dims, Side side);
// One tensor's least stride by magnitude, or INT64_MAX if it has none of the dimensions.
int64_t least_stride(DimSpan dims, Side side);
// How many consecutive elements of one tensor the leading dimensions address in order.
int64_t leading_run(DimSpan dims, Side side);

// Of one flat index, innermost dimension first.
int64_t offset_in_addend(DimSpan dims, int64_t flat);

// Walks through all the indices of some dimensions, innermost first, and keeps their offsets.
class Odometer {
 public:
  Odometer(DimSpan dims, int64_t flat) : dims_(dims) {
    for (size_t d = 0; d < dims.size(); ++d) {
      index_[d] = flat % dims[d].size;
      flat /= dims[d].size;
      for (Side side : kSides) offset[side] += index_[d] * dims[d].stride[side];
    }
  }
  void advance() {
    for (size_t d = 0; d < dims_.size(); ++d) {
      const int64_t move = ++index_[d] < dims_[d].size ? 1 : 1 - dims_[d].size;
      for (Side side : kSides) offset[side] += move * dims_[d].stride[side];
      if (move == 1) return;
      index_[d] = 0;
    }
  }

  int64_t index(size_t d) const { return index_[d]; }

  Offsets offset = {};

 private:
  DimSpan dims_;
  int64_t index_[Dims::kCapacity];
};

// Sorts by one tensor's strides, with the dimensions that it lacks last.
void sort_by(Dims& dims, Side side);
// Joins every two dimensions of which one continues the other in all the tensors.
void fuse(Dims& dims);
// Orders for two tensors at once: `tile` elements along `first`, then along `second`, then the rest.
void interleave(Dims& dims, Side first, Side second, int64_t tile);

}  // namespace fasteinsum
