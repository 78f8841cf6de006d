// torch's functorch headers include this, but its wheels lack it. These declarations let the functions that name
// it compile. We call none of them.
#pragma once

#include <string>

namespace nlohmann {
struct json {
  template <class... Values>
  json(const Values&...);
  static json parse(const std::string&);
  std::string dump() const;
  template <class Value>
  Value get() const;
};
}  // namespace nlohmann
