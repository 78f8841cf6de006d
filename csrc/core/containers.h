// What we need beyond the standard library's containers and algorithms.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <iterator>
#include <memory>
#include <type_traits>
#include <version>

namespace fasteinsum {

// A list that needs no allocation while it is short. A tiny call has time for none.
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

// The algorithms of std::ranges. libc++ has them only from version 16, so for older ones this has those that
// we use.
#if !defined(_LIBCPP_VERSION) || defined(__cpp_lib_ranges)
namespace ranges = std::ranges;
#else
namespace ranges {

// The same predicate or comparison, on projections of the items.
constexpr auto on(auto function, auto... projections) {
  return [=](const auto&... items) { return std::invoke(function, std::invoke(projections, items)...); };
}
constexpr auto equals(const auto& value) {
  return [&](const auto& item) { return item == value; };
}

using Same = std::identity;
#define FE_WHOLE(range) std::begin(range), std::end(range)

constexpr bool all_of(auto&& items, auto test) { return std::all_of(FE_WHOLE(items), on(test, Same())); }
constexpr bool any_of(auto&& items, auto test) { return std::any_of(FE_WHOLE(items), on(test, Same())); }
constexpr bool none_of(auto&& items, auto test) { return !ranges::any_of(items, test); }
constexpr auto count_if(auto&& items, auto test) { return std::count_if(FE_WHOLE(items), on(test, Same())); }
constexpr auto find_if(auto&& items, auto test) { return std::find_if(FE_WHOLE(items), on(test, Same())); }
constexpr void copy(auto&& items, auto to) { std::copy(FE_WHOLE(items), to); }
constexpr void copy_if(auto&& items, auto to, auto test) { std::copy_if(FE_WHOLE(items), to, test); }
constexpr void for_each(auto&& items, auto visit) { std::for_each(FE_WHOLE(items), visit); }
constexpr void reverse(auto&& items) { std::reverse(FE_WHOLE(items)); }
constexpr bool is_sorted(auto&& items) { return std::is_sorted(FE_WHOLE(items)); }
constexpr auto max(auto&& items) { return *std::max_element(FE_WHOLE(items)); }

template <class Key = Same>
constexpr auto count(auto&& items, const auto& value, Key key = {}) {
  return std::count_if(FE_WHOLE(items), on(equals(value), key));
}
template <class Key = Same>
constexpr auto find(auto&& items, const auto& value, Key key = {}) {
  return std::find_if(FE_WHOLE(items), on(equals(value), key));
}

template <class Less = std::less<>, class Key = Same>
constexpr auto min_element(auto&& items, Less less = {}, Key key = {}) {
  return std::min_element(FE_WHOLE(items), on(less, key, key));
}
template <class Less = std::less<>, class Key = Same>
constexpr auto min(auto&& items, Less less = {}, Key key = {}) {
  return *ranges::min_element(items, less, key);
}
template <class Less = std::less<>, class Key = Same>
void sort(auto&& items, Less less = {}, Key key = {}) {
  std::sort(FE_WHOLE(items), on(less, key, key));
}
template <class Less = std::less<>, class Key = Same>
void stable_sort(auto&& items, Less less = {}, Key key = {}) {
  std::stable_sort(FE_WHOLE(items), on(less, key, key));
}

template <class Equal = std::equal_to<>, class First = Same, class Second = Same>
constexpr bool equal(auto&& a, auto&& b, Equal are_equal = {}, First first = {}, Second second = {}) {
  return std::equal(FE_WHOLE(a), FE_WHOLE(b), on(are_equal, first, second));
}
template <class Equal = std::equal_to<>, class Key = Same>
constexpr bool is_permutation(auto&& a, auto&& b, Equal are_equal = {}, Key first = {}, Key second = {}) {
  return std::is_permutation(FE_WHOLE(a), FE_WHOLE(b), on(are_equal, first, second));
}

#undef FE_WHOLE
}  // namespace ranges
#endif

}  // namespace fasteinsum
