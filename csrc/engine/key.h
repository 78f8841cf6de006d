// What a cache looks a value up by: the bytes of everything that the value depends on.
#pragma once

#include <string_view>

#include "engine/request.h"

namespace fasteinsum {

template <class Part>
constexpr bool kIsPlainBytes =
    std::is_scalar_v<Part> || std::is_same_v<Part, Properties> || std::is_same_v<Part, Spelling>;
static_assert(std::has_unique_object_representations_v<Properties> &&
                  std::has_unique_object_representations_v<Spelling>,
              "padding would be part of a key");

// Every list carries its length, so that different calls never spell the same key.
class Key {
 public:
  template <class... Parts>
  void add(const Parts&... parts) {
    if constexpr ((kIsPlainBytes<Parts> && ...)) {
      char* to = bytes_.extend((sizeof parts + ...));
      ((to = std::copy_n(reinterpret_cast<const char*>(&parts), sizeof parts, to)), ...);
    } else {
      (add_part(parts), ...);
    }
  }
  std::string_view bytes() const { return {bytes_.data(), bytes_.size()}; }

 private:
  template <class Part>
  void add_part(const Part& part) {
    if constexpr (kIsPlainBytes<Part>) {
      add(part);
    } else if constexpr (std::is_scalar_v<typename Part::value_type>) {
      add_part(uint32_t(part.size()));
      bytes_.append(reinterpret_cast<const char*>(part.data()), part.size() * sizeof part[0]);
    } else {
      add_part(uint32_t(part.size()));
      for (const auto& item : part) add_part(item);
    }
  }
  void add_part(const Operand& operand) {
    add(static_cast<const Properties&>(operand), uint32_t(operand.sizes.size()));
    for (size_t axis = 0; axis < operand.sizes.size(); ++axis)
      add(operand.sizes[axis], operand.strides[axis]);
  }
  void add_part(const Order& order) {
    add(order.kind, order.is_automatic());
    if (!order.is_automatic()) add(order.strategy, order.steps);
  }
  void add_part(const Request& request) {
    add(request.hardware, request.device_index, request.threads, request.type.has_value(),
        request.type.value_or(Element::Bool), request.result_order, request.may_view, request.scaled,
        request.semiring, request.in_stages, request.is_lowered, request.spelling, request.keeps_order,
        request.follows_original, request.memory_limit, request.mapped,
        uint32_t(request.original_path.size()), uint32_t(request.cuts.size()));
    for (const auto& [left, right] : request.original_path) add(left, right);
    for (const auto& [label, extent] : request.cuts) add(label, extent);
    if (request.result_order >= ResultOrder::Exact) add(request.strides);
  }

  InlineVector<char, 768> bytes_;
};

}  // namespace fasteinsum
