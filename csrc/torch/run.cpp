#include "torch/run.h"

#include "engine/run.h"
#include "torch/profiler.h"

namespace fasteinsum {
namespace {

// Each intermediate is a tensor, so that the device's own allocator orders its uses.
class TensorWorkspace final : public Workspace {
 public:
  TensorWorkspace(const Program& program, c10::Device device)
      : tensors_(program.intermediates()), device_(device) {}

  Buffer find(const Place& place) override {
    at::Tensor& tensor = tensors_[place.index];
    if (!tensor.defined()) tensor = allocate({place.elements}, {1}, place.type, device_);
    return {nullptr, &tensor};
  }
  void release(const Place& place) override { tensors_[place.index].reset(); }

 private:
  Tensors tensors_;
  c10::Device device_;
};

}  // namespace

void run_into(const Plan& plan, at::TensorList operands, const at::Tensor& result, const Scaling* scaling,
              bool shows_steps) {
  const Program& program = *plan.program;
  c10::SmallVector<Buffer, 6> buffers;
  for (const at::Tensor& operand : operands) {
    check_storage(operand);
    buffers.push_back(program.is_addressed()
                          ? Buffer{static_cast<char*>(const_cast<void*>(operand.const_data_ptr()))}
                          : Buffer{nullptr, &operand});
  }

  if (!program.is_addressed()) {
    TensorWorkspace workspace(program, result.device());
    return run_with(workspace, {plan, buffers.data(), {nullptr, &result}, scaling, poll_signals});
  }
  std::optional<ProfiledSteps> profiled;
  if (shows_steps && at::hasCallbacks()) profiled.emplace(plan, operands);
  const Buffer target = {static_cast<char*>(result.mutable_data_ptr())};
  with_torchs_errors([&] {
    const TensorOperands checked(plan.checks_range ? operands : at::TensorList());
    if (run_at({plan, buffers.data(), target, scaling, poll_signals}, checked)) return;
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
