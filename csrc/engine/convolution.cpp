#include "engine/convolution.h"

#include "cpu/convolution_task.h"
#include "engine/caches.h"

namespace fasteinsum {
namespace {

// Nodes that write different positions of one result.
class InTurn final : public Task {
 public:
  InTurn(const std::vector<Convolution>& nodes, const cpu::Machine& machine, bool may_be_winograd) {
    constexpr double kStartOfNode = 4000;
    tasks_.reserve(nodes.size());
    for (const Convolution& node : nodes) {
      const Task& task = tasks_.emplace_back(node, machine, may_be_winograd);
      cycles += task.cycles + kStartOfNode;
      memory.scratch = std::max(memory.scratch, task.memory.scratch);
    }
  }

  void run(const Buffer* tensors, const Buffer& result, const Context& context) const override {
    for (const Task& task : tasks_) task.run(tensors, result, context);
  }
  StepReport report() const override { return tasks_[0].report(); }

 private:
  std::vector<cpu::ConvolutionTask> tasks_;
};

}  // namespace

SharedPlan plan_convolution(const Convolution& node, bool goes_backwards, const cpu::Machine& machine,
                            bool may_be_winograd) {
  Key key;
  constexpr const void* kNoBinding = nullptr;  // where other keys have theirs
  key.add(kNoBinding, goes_backwards, may_be_winograd, machine.threads, machine.most_scratch, node.type,
          node.has_bias, node.is_for_weights, node.groups, node.input_channels, node.output_channels,
          node.input_stride, node.output_stride, node.group_stride, node.filter_stride, node.channel_stride);
  for (const Convolution::Axis& axis : node.axes)
    key.add(std::bit_cast<std::array<int64_t, sizeof axis / sizeof(int64_t)>>(axis));
  const auto make = [&] {
    const auto plan = std::make_shared<Plan>();
    plan->type = node.type;
    plan->program.emplace(std::make_unique<InTurn>(goes_backwards ? node.backwards() : std::vector{node},
                                                   machine, may_be_winograd),
                          Convolution::kTensors, true);
    return plan;
  };
  return caches().calls.get(key, make, true);
}

}  // namespace fasteinsum
