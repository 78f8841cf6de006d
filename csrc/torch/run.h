// Runs a plan's program on tensors, and shows it to torch's profiler. This knows nothing of autograd.
#pragma once

#include <ATen/record_function.h>

#include "core/plan.h"
#include "engine/planning.h"
#include "python/signals.h"
#include "torch/binding.h"
#include "torch/tensors.h"

namespace fasteinsum {

// As poll_signals, but a handler has autograd and version counters even if the caller is below them.
void poll_signals_above_autograd();

// The equation, and each operand on its own, since the profiler gives no shapes for a list.
std::vector<c10::IValue> profiled_inputs(std::string_view equation, at::TensorList operands);

// The profiler counts FLOPs only for operators that it knows by name. So while our kernels run, this reports
// each pairwise step as the bmm or mul that it stands for. The last of them gets the time of all.
class ProfiledSteps {
 public:
  ProfiledSteps(const Plan& plan, at::TensorList operands);

 private:
  std::optional<at::RecordFunction> last_;
  std::optional<at::DisableRecordFunctionGuard> nothing_else_;  // or a step that ATen runs would count twice
};

// Each intermediate is a tensor, so that the device's own allocator orders its uses.
class TensorWorkspace final : public Workspace {
 public:
  TensorWorkspace(const Program& program, c10::Device device)
      : tensors_(program.needs().intermediates), device_(device) {}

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

using Buffers = c10::SmallVector<Buffer, 6>;
// The tensors must outlive them.
Buffers buffers_of(at::TensorList tensors, const Program& program);

// Runs a plan's program, and finds the memory for it. This knows nothing of autograd.
// If the plan's steps leave the range of their dtype, this runs the original's instead. So with a plan that
// checks its range, the scaling must not read the result.
// Unless it `shows_steps`, torch's profiler does not hear of their FLOPs.
void run_into(const Plan& plan, at::TensorList operands, const at::Tensor& result,
              const Scaling* scaling = nullptr, bool shows_steps = true);
at::Tensor run(const Plan& plan, at::TensorList operands);

}  // namespace fasteinsum
