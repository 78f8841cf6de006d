#include "torch/profiler.h"

#include <ATen/EmptyTensor.h>

namespace fasteinsum {

std::vector<c10::IValue> profiled_inputs(std::string_view equation, at::TensorList operands) {
  std::vector<c10::IValue> inputs = {std::string(equation)};
  inputs.insert(inputs.end(), operands.begin(), operands.end());
  return inputs;
}

ProfiledSteps::ProfiledSteps(const Plan& plan, at::TensorList tensors) {
  const TensorOperands operands(tensors);
  Sizes sizes;
  bind_sizes(*plan.expression, operands, sizes);
  const std::vector<Labels> labels = labels_along(*plan.expression, operands, plan.path);
  for (size_t step = 0; step < plan.path.size(); ++step) {
    int64_t batch = 1, rows = 1, columns = 1, terms = 1;
    for (int label = 0; label < plan.expression->label_count; ++label) {
      const auto is_in = [&](size_t tensor) { return ranges::count(labels[tensor], label) > 0; };
      const bool left = is_in(plan.path[step][0]), right = is_in(plan.path[step][1]);
      if (is_in(operands.size() + step))
        (left && right ? batch : left ? rows : columns) *= sizes[label];
      else if (left && right)
        terms *= sizes[label];
    }
    const auto shaped = [&](int64_t height, int64_t width) {
      return c10::IValue(
          at::Tensor(at::detail::empty_meta({batch, height, width}, scalar_type_of(plan.type))));
    };
    const std::vector<c10::IValue> inputs = {shaped(rows, terms == 1 ? columns : terms),
                                             shaped(terms, columns)};
    last_.reset();
    if (last_.emplace(at::RecordScope::FUNCTION).isActive())
      last_->before(terms == 1 ? "aten::mul" : "aten::bmm",
                    c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
  }
  nothing_else_.emplace();
}

}  // namespace fasteinsum
