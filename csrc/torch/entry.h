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

  Spelling spelling = spellings::kOwnOnTensors;
  int mapped = 0;  // these two as in Request
  PathSpan original_path = {};
  bool in_stages = false;      // even where the operator could take the whole call
  bool sees_to_memory = true;  // unless Python has
};

SharedPlan plan_in_stages(std::string_view equation, at::TensorList operands, const Options& options);

// Does just what the options ask for, or returns no tensor and leaves `out` as it was. The operands must have
// no obstacle, and autocast may replace them. Planning is done by the time that `before_long_work` is called.
at::Tensor einsum(
    std::string_view equation, Tensors& operands, const Options& options = {},
    c10::function_ref<void()> before_long_work = [] {});

}  // namespace fasteinsum
