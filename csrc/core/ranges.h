// The algorithms of std::ranges. libc++ has them only from version 16, so for older ones this has those that
// we use.
#pragma once

#include <algorithm>
#include <functional>
#include <iterator>
#include <version>

namespace fasteinsum {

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
