// The entry for tensors: operands in, a cached plan, and the result out.
#pragma once

#include <c10/util/FunctionRef.h>

#include "python/arguments.h"
#include "torch/run.h"

namespace fasteinsum {

inline const Keywords kNoKeywords;

struct Options {
  const Keywords* keywords = &kNoKeywords;
  // The two keywords that are Python's objects there.
  std::optional<Element> type = std::nullopt;
  const at::Tensor* out = nullptr;

  // These six are as in Request.
  Spelling spelling = spellings::kOwnOnTensors;
  const std::shared_ptr<const Expression>* expression = nullptr;
  const Decision* decision = nullptr;
  int mapped = 0;
  PathSpan original_path = {};
  Leeway leeway = Leeway::Any;

  // On the CPU, of the result's type, and without a memory limit. Its strides are by axis of the result.
  const at::Tensor* addend = nullptr;
  std::span<const int64_t> addend_strides = {};

  bool in_stages = false;  // even where the operator could take the whole call
};

// A result, or nothing if the call is declined.
using Answer = std::optional<at::Tensor>;

// Does just what the options ask for, or declines and leaves `out` as it was. The operands must have no
// obstacle, and autocast may replace them. Planning is done by the time that `before_long_work` is called.
Answer einsum(
    std::string_view equation, Tensors& operands, const Options& options = {},
    c10::function_ref<void()> before_long_work = [] {});

SharedPlan plan_in_stages(std::string_view equation, at::TensorList operands, const Options& options);

}  // namespace fasteinsum
