#include "torch/run.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/InferenceMode.h>

#include "engine/run.h"

namespace fasteinsum {

void poll_signals_above_autograd() {
  const c10::impl::ForceDispatchKeyGuard as_in_python(keys_above_autograd());
  poll_signals();
}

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

Buffers buffers_of(at::TensorList tensors, const Program& program) {
  Buffers buffers;
  for (const at::Tensor& tensor : tensors) {
    check_storage(tensor);
    buffers.push_back(program.is_addressed()
                          ? Buffer{static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()))}
                          : Buffer{nullptr, &tensor});
  }
  return buffers;
}

void run_into(const Plan& plan, at::TensorList operands, const at::Tensor& result, const Scaling* scaling,
              bool shows_steps) {
  const Program& program = *plan.program;
  const Buffers buffers = buffers_of(operands, program);
  if (!program.is_addressed()) {
    TensorWorkspace workspace(program, result.device());
    return run_with(workspace,
                    {plan, buffers.data(), {nullptr, &result}, scaling, poll_signals_above_autograd});
  }
  std::optional<ProfiledSteps> profiled;
  if (shows_steps && at::hasCallbacks()) profiled.emplace(plan, operands);
  const Buffer target = {static_cast<char*>(result.mutable_data_ptr())};
  with_torchs_errors([&] {
    const TensorOperands checked(plan.checks_range ? operands : at::TensorList());
    if (run_at({plan, buffers.data(), target, scaling, poll_signals_above_autograd}, checked)) return;
    if (const SharedPlan safe =
            plan_like_original(tensor_binding(), plan, checked, request_on(result.device())))
      run_into(*safe, operands, result, scaling, false);
  });
}

at::Tensor run(const Plan& plan, at::TensorList operands) {
  at::Tensor result = allocate(plan.sizes, plan.strides, plan.type, operands[0].device());
  run_into(plan, operands, result);
  return result;
}

}  // namespace fasteinsum
