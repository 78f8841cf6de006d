// All that a plan depends on, apart from the equation and the operands.
#pragma once

#include <cmath>
#include <optional>
#include <string_view>

#include "core/plan.h"
#include "engine/choice.h"
#include "engine/spellings.h"

namespace fasteinsum {

enum class Hardware : uint8_t { Cpu, Cuda, Mps, Xpu };
constexpr std::string_view kHardwareNames[] = {"cpu", "cuda", "mps", "xpu"};

// The `optimize` option.
struct Order {
  enum Kind : uint8_t { LeftToRight, Strategy, Steps } kind = Strategy;
  std::string_view strategy = "auto";
  std::vector<int64_t> steps = {};  // in opt_einsum's format: each one's length, and its positions

  bool is_automatic() const { return kind == Strategy && strategy == "auto"; }
};

// How the result is to lie in memory.
enum class ResultOrder : uint8_t {
  Usual,      // as the spelling has it
  Rows,       // contiguous
  Columns,    // the reverse of that
  Exact,      // by the request's strides, or contiguous if they do not fit
  Preferred,  // the same, unless another order is much cheaper
};

constexpr int64_t kNoLimit = INT64_MAX;

// A call may take this much beyond what the original would. The rest of the 64 MiB that the docs promise is
// for scratch memory, and for pages that are rounded up.
constexpr int64_t kUnaskedBytes = 40 << 20;

struct Request {
  Hardware hardware = Hardware::Cpu;
  int8_t device_index = -1;
  int threads = 1;                             // on the CPU
  std::optional<Element> type = std::nullopt;  // if not the one that torch gives
  ResultOrder result_order = ResultOrder::Usual;
  std::span<const int64_t> strides = {};
  bool may_view = true;  // the result may share the memory of a single operand
  bool scaled = false;
  std::span<const int64_t> addend_strides = {};  // as in TreeOptions. A call with cuts cannot have any.
  Semiring semiring = Semiring::Plain;
  bool in_stages = false;
  bool is_intermediate = false;  // the result of a sparse call, which later factors will multiply
  // A pass with its cotangent as one more factor gives the gradients of this many first factors instead.
  int gradients = 0;
  bool is_lowered = false;  // by autocast, so the original's steps decide the result's dtype
  Spelling spelling = spellings::kOperator;
  // The equation's, if the caller has it. Then one or two operands of a given `type` are planned without
  // Python, unless they have a memory limit.
  const std::shared_ptr<const Expression>* expression = nullptr;
  PathSpan original_path = {};  // if the caller knows it
  Leeway leeway = Leeway::Any;
  int64_t memory_limit = kNoLimit;
  std::span<const Cut> cuts = {};      // that a path brings
  int mapped = 0;                      // how many leading axes of the result are vmap's
  const Decision* decision = nullptr;  // if the original is to run a call for which it is the faster
  bool is_described = false;           // and will not run
};

// What a cache looks a value up by: the bytes of everything that the value depends on.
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
        request.semiring, request.in_stages, request.is_intermediate, request.is_lowered, request.spelling,
        request.leeway, request.memory_limit, request.mapped, request.gradients,
        uint32_t(request.original_path.size()), uint32_t(request.cuts.size()),
        uint32_t(request.addend_strides.size()));
    for (int64_t stride : request.addend_strides) add(stride);
    for (const auto& [left, right] : request.original_path) add(left, right);
    for (const auto& [label, extent] : request.cuts) add(label, extent);
    if (request.result_order >= ResultOrder::Exact) add(request.strides);
  }

  InlineVector<char, 768> bytes_;
};

}  // namespace fasteinsum
