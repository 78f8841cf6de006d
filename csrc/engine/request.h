// All that a plan depends on, apart from the equation and the operands.
#pragma once

#include <optional>
#include <string_view>

#include "core/program.h"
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
  Semiring semiring = Semiring::Plain;
  bool in_stages = false;
  bool is_lowered = false;  // by autocast, so the original's steps decide the result's dtype
  Spelling spelling = spellings::kOperator;
  PathSpan original_path = {};    // if the caller knows it
  bool keeps_order = false;       // the path is the original's
  bool follows_original = false;  // and so is every sum, since a run has left the range of its dtype
  int64_t memory_limit = kNoLimit;
  std::span<const Cut> cuts = {};  // that a path brings
  int mapped = 0;                  // how many leading axes of the result are vmap's
  bool is_described = false;       // and will not run
};

}  // namespace fasteinsum
