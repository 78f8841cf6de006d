// A list that needs no allocation while it is short. A tiny call has time for none.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <type_traits>

namespace fasteinsum {

template <class T, size_t Room>
class InlineVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  InlineVector() {}
  InlineVector(const InlineVector&) = delete;

  // Adds `count` items without values, and returns the first. Earlier pointers may then be stale.
  T* extend(size_t count) {
    if (size_ + count > capacity_) move_to_heap(2 * (size_ + count));
    size_ += count;
    return end() - count;
  }
  void push_back(const T& item) { *extend(1) = item; }
  void append(const T* items, size_t count) { std::copy_n(items, count, extend(count)); }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return items_; }
  const T* data() const { return items_; }
  T* begin() { return items_; }
  const T* begin() const { return items_; }
  T* end() { return items_ + size_; }
  const T* end() const { return items_ + size_; }
  T& operator[](size_t index) { return items_[index]; }
  const T& operator[](size_t index) const { return items_[index]; }

 private:
  void move_to_heap(size_t capacity) {
    std::unique_ptr<char[]> larger(new char[capacity * sizeof(T)]);
    std::memcpy(larger.get(), items_, size_ * sizeof(T));
    heap_ = std::move(larger);
    items_ = reinterpret_cast<T*>(heap_.get());
    capacity_ = capacity;
  }

  alignas(T) char room_[Room * sizeof(T)];
  std::unique_ptr<char[]> heap_;
  T* items_ = reinterpret_cast<T*>(room_);
  size_t size_ = 0, capacity_ = Room;
};

}  // namespace fasteinsum
