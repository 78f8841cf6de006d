#include "core/program.h"

#include <optional>

#include "core/arena.h"

namespace fasteinsum {
namespace {

constexpr double kCyclesWorthAPoll = 1e5;
constexpr size_t kUsualOperands = 4;

// The nodes that get an instruction, in order.
std::vector<int> unfused_order(const Tree& tree, const std::map<int, Fusion>& fusions) {
  std::vector<int> order = tree.order();
  if (fusions.empty()) return order;
  std::vector<bool> absorbed(tree.nodes.size());
  for (const auto& [root, fusion] : fusions) {
    for (int member : fusion.members) absorbed[member] = member != root;
  }
  std::erase_if(order, [&](int node) { return absorbed[node]; });
  return order;
}

}  // namespace

Program::Program(const Tree& tree, const Device& device, std::vector<PlanRow>* rows)
    : is_addressed_(device.is_addressed()) {
  std::map<int, Fusion> fusions = device.fuse(tree, rows != nullptr);
  const std::vector<int> order = unfused_order(tree, fusions);
  std::optional<Arena> arena;  // most programs have one step, and need none
  std::map<int, Place> alive;
  if (order.size() > 1) arena.emplace();
  instructions_.reserve(order.size());
  for (int index : order) {
    const Node& node = tree.nodes[index];
    Place result = {Place::Result, int(instructions_.size()), node.type, tree.elements(index), 0};
    if (index != tree.root) {
      result.kind = Place::Intermediate, result.offset = arena->take(tree.bytes(index));
      alive.emplace(index, result);
      arena_bytes_ = arena->size(), cycles_ += device.price_keeping(tree.bytes(index));
    }

    Instruction& instruction = instructions_.emplace_back();
    const int children[] = {node.left, node.right};
    std::span<const int> operands(children, node.right < 0 ? 1 : 2);
    const size_t first_row = rows ? rows->size() : 0;
    if (const auto fused = fusions.find(index); fused != fusions.end()) {
      instruction.task = std::move(fused->second.task), operands = fused->second.inputs;
      if (rows) rows->insert(rows->end(), fused->second.rows.begin(), fused->second.rows.end());
    } else {
      instruction.task = device.compile(tree.step(index));
      if (rows && !node.repeats.never()) rows->push_back(row_for(tree, index, instruction.task->report()));
    }
    for (size_t i = first_row; rows && i < rows->size(); ++i) (*rows)[i].live_bytes += arena_bytes_;
    cycles_ += instruction.task->cycles;

    // In a tree, a tensor's one reader is also its last.
    instruction.places.reserve(operands.size() + 1);
    for (int operand : operands) {
      if (operand < tree.inputs) {
        instruction.places.push_back({Place::Input, operand, {}, 0, 0});
      } else {
        instruction.places.push_back(alive.extract(operand).mapped());
        arena->release(instruction.places.back().offset, tree.bytes(operand));
      }
    }
    instruction.places.push_back(result);
  }
}

void Program::run(const Buffer* inputs, const Buffer& result, Workspace& workspace,
                  const Context& context) const {
  double since_poll = 0;
  for (const auto& [task, places] : instructions_) {
    if (since_poll >= kCyclesWorthAPoll) context.poll(), since_poll = 0;
    Buffer few[kUsualOperands + 1];
    std::vector<Buffer> many(places.size() > std::size(few) ? places.size() : 0);
    Buffer* const buffers = many.empty() ? few : many.data();
    for (Buffer* buffer = buffers; const Place& place : places) {
      *buffer++ = place.kind == Place::Input    ? inputs[place.index]
                  : place.kind == Place::Result ? result
                                                : workspace.find(place);
    }
    task->run(buffers, buffers[places.size() - 1], context);
    for (const Place& place : std::span(places).first(places.size() - 1)) {
      if (place.kind == Place::Intermediate) workspace.release(place);
    }
    since_poll += task->cycles;
  }
}

}  // namespace fasteinsum
