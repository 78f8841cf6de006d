#include "torch/run.h"

#include "cpu/scratch.h"

namespace fasteinsum {
namespace {

// A thread keeps an arena up to this size for its next call.
constexpr int64_t kKeptArenaBytes = 8 << 20;

void poll_interpreter() { interpreter->poll(); }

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

void run_at(const Program& program, const Buffer* operands, const Buffer& result, const Scaling* scaling) {
  const int64_t bytes = program.arena_bytes();
  const bool keeps = bytes <= kKeptArenaBytes && !poisons_new_tensors;
  const cpu::Scratch kept(cpu::Scratch::Intermediates, keeps ? bytes : 0);
  const at::Tensor owned = keeps ? at::Tensor() : allocate({bytes}, {1}, Element::U8, c10::kCPU);
  ArenaWorkspace workspace(keeps ? kept.data() : static_cast<char*>(owned.mutable_data_ptr()));
  program.run(operands, result, workspace, {poll_interpreter, scaling});
}

void run_into(const Plan& plan, at::TensorList operands, const at::Tensor& result, const Scaling* scaling) {
  const Program& program = *plan.program;
  c10::SmallVector<Buffer, 6> buffers;
  for (const at::Tensor& operand : operands) {
    check_storage(operand);
    buffers.push_back(program.is_addressed()
                          ? Buffer{static_cast<char*>(const_cast<void*>(operand.const_data_ptr()))}
                          : Buffer{nullptr, &operand});
  }
  if (program.is_addressed())
    return run_at(program, buffers.data(), {static_cast<char*>(result.mutable_data_ptr())}, scaling);
  TensorWorkspace workspace(program, result.device());
  program.run(buffers.data(), {nullptr, &result}, workspace, {poll_interpreter, scaling});
}

at::Tensor run(const Plan& plan, at::TensorList operands) {
  at::Tensor result = allocate(plan.sizes, plan.strides, plan.type, operands[0].device());
  run_into(plan, operands, result);
  return result;
}

}  // namespace fasteinsum
