#include "core/plan.h"

#include <numeric>

namespace fasteinsum {

void Plan::compile(std::span<const Operand> operands, const Sizes& label_sizes, const Device& device,
                   bool strides_are_fixed, std::vector<PlanRow>* rows) {
  if (std::ranges::count(sizes, 0)) return void(program.emplace());
  Tree tree = grow_tree(*expression, operands, label_sizes, path, type, strides);
  tree.nodes[tree.root].fixed = strides_are_fixed || tree.nodes[tree.root].repeats.never();
  tree.nodes[tree.root].scaled = scaled, tree.semiring = semiring;
  if (semiring != Semiring::Plain) {
    for (Node& node : tree.nodes) node.repeats = {};  // the best of equal terms is that term
  }
  device.arrange(tree);
  program.emplace(tree, device, rows);
  for (const Axis& axis : tree.nodes[tree.root].axes) strides[axis.label] = axis.stride;
}

void Plan::split_into_stages(std::span<const Operand> operands) {
  std::vector<Labels> labels = labels_along(*expression, operands, path);
  for (size_t i = 0; i < operands.size(); ++i) {
    // As the operand is once its diagonals are taken: each label where it first stood.
    labels[i].clear();
    for (int label : expression->terms[i]) {
      if (!std::ranges::count(labels[i], label)) labels[i].push_back(label);
    }
  }
  Labels output(expression->rank);
  std::iota(output.begin(), output.end(), 0);
  if (path.empty()) stages.push_back({renumbered({labels[0]}, output), {0, -1}});
  for (size_t i = 0; i < path.size(); ++i) {
    const auto [left, right] = path[i];
    stages.push_back({renumbered({labels[left], labels[right]},
                                 i + 1 == path.size() ? output : labels[operands.size() + i]),
                      path[i]});
  }
}

}  // namespace fasteinsum
