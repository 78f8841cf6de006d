#include "aten/program.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "runtime/tensors.h"

namespace fasteinsum::aten {

Pricing pricing_for(const DeviceTraits& device) {
  // A copy counts for more than its time, so that a layout that avoids one wins.
  constexpr double kCopiedByte = 8;
  return {[&device](const Step& step) {
            const Launch launch(step, device);
            return launch.cost() + kCopiedByte * launch.report().copied_bytes;
          },
          0, 1};
}

Program::Program(const Tree& tree, const DeviceTraits& device, std::vector<PlanRow>* rows)
    : node_count_(tree.nodes.size()) {
  int64_t live_bytes = 0;
  for (int index : tree.order()) {
    const Node& node = tree.nodes[index];
    instructions_.push_back(
        {Launch(tree.step(index), device), node.left, node.right, index, tree.elements(index), node.type});
    if (!rows) continue;
    if (index != tree.root) live_bytes += tree.bytes(index);
    rows->emplace_back(row_for(tree, index, instructions_.back().launch.report())).live_bytes = live_bytes;
    for (int child : {node.left, node.right}) live_bytes -= child >= tree.inputs ? tree.bytes(child) : 0;
  }
}

void Program::run(at::TensorList inputs, const at::Tensor& result, void (*poll)()) const {
  // The caller has dealt with autograd and autocast, and these views never escape.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  c10::SmallVector<at::Tensor, 8> tensors(inputs.begin(), inputs.end());
  // The tree has counted the signs. Left to ATen, some conversions would drop them.
  for (at::Tensor& tensor : tensors) {
    if (tensor.is_neg()) tensor = tensor._neg_view();
  }
  tensors.resize(node_count_);
  for (const Instruction& step : instructions_) {
    if (&step != &instructions_.front()) poll();
    tensors[step.result] =
        &step == &instructions_.back() ? result : allocate({step.elements}, {1}, step.type, result.device());
    const at::Tensor left = std::move(tensors[step.left]),
                     right = step.right < 0 ? at::Tensor() : std::move(tensors[step.right]);
    step.launch.run(left, right, tensors[step.result]);
  }
}

}  // namespace fasteinsum::aten
