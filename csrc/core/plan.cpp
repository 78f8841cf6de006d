#include "core/plan.h"

#include <numeric>

namespace fasteinsum {

namespace {

// An operand's labels once its diagonals are taken: each where it first stood.
Labels without_repeats(const Labels& term) {
  Labels labels;
  for (int label : term) {
    if (!ranges::count(labels, label)) labels.push_back(label);
  }
  return labels;
}

}  // namespace

void Plan::compile(std::span<const Operand> operands, const Sizes& label_sizes, const Device& device,
                   bool strides_are_fixed, std::vector<PlanRow>* rows) {
  if (ranges::count(sizes, 0)) return void(program.emplace());
  Tree tree = grow_tree(*expression, operands, label_sizes, path, {type, working_type, semiring}, strides);
  tree.nodes[tree.root].fixed = strides_are_fixed || tree.nodes[tree.root].repeats.never();
  tree.nodes[tree.root].scaled = scaled;
  device.arrange(tree);
  program.emplace(tree, device, rows);
  for (const Axis& axis : tree.nodes[tree.root].axes) strides[axis.label] = axis.stride;
}

void Plan::split_into_stages(std::span<const Operand> operands) {
  Labels output(expression->rank);
  std::iota(output.begin(), output.end(), 0);
  if (path.empty())
    return stages.push_back({renumbered({without_repeats(expression->terms[0])}, output), {0, -1}});

  std::vector<Labels> labels = labels_along(*expression, operands, path);
  Holders holders(*expression);
  for (size_t i = 0; i < operands.size(); ++i) {
    for (int label : labels[i]) holders.add(label);
  }
  // Where each tensor of the path stands among the operands and the stages' results.
  std::vector<int> places(labels.size());
  const auto add_stage = [&](Expression step, std::array<int, 2> inputs) {
    stages.push_back({std::move(step), inputs});
    return operands.size() + stages.size() - 1;
  };
  for (int i = 0; i < int(operands.size()); ++i) {
    Labels shared = labels[i];
    labels[i] = without_repeats(expression->terms[i]);
    places[i] = i;
    // As a stage of its own, a sum within one operand leaves less to save for backward.
    if (std::erase_if(shared, [&](int label) { return holders.is_finished(label); }) == 0) continue;
    places[i] = add_stage(renumbered({labels[i]}, shared), {i, -1});
    labels[i] = shared;
  }
  for (size_t i = 0; i < path.size(); ++i) {
    const auto [left, right] = path[i];
    const Labels& kept = i + 1 == path.size() ? output : labels[operands.size() + i];
    places[operands.size() + i] =
        add_stage(renumbered({labels[left], labels[right]}, kept), {places[left], places[right]});
  }
}

}  // namespace fasteinsum
