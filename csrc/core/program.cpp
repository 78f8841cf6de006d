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

bool is_same_work(const Step& a, const Step& b) {
  return a.element == b.element && a.conjugated == b.conjugated && a.repeats.count == b.repeats.count &&
         std::ranges::equal(a.dims, b.dims);
}

// One tensor given twice may be summed twice. Drops from `order` each node that repeats an earlier one, and
// returns those that stand in for them.
std::map<int, int> drop_repeats(const Tree& tree, const std::map<int, Fusion>& fusions,
                                std::vector<int>& order) {
  std::map<int, int> stand_ins;
  if (std::ranges::none_of(tree.nodes, [](const Node& node) { return node.twin >= 0; })) return stand_ins;
  const auto source = [&](int node) {
    return node < 0 ? node : stand_ins.contains(node) ? stand_ins[node] : tree.first_twin(node);
  };
  const auto sources = [&](int node) {
    return std::pair(source(tree.nodes[node].left), source(tree.nodes[node].right));
  };
  std::vector<int> kept;
  for (int node : order) {
    const auto same = std::ranges::find_if(kept, [&](int earlier) {
      return node != tree.root && !fusions.contains(node) && !fusions.contains(earlier) &&
             sources(earlier) == sources(node) && is_same_work(tree.step(earlier), tree.step(node));
    });
    same == kept.end() ? kept.push_back(node) : void(stand_ins[node] = *same);
  }
  order = kept;
  return stand_ins;
}

}  // namespace

Program::Program(const Tree& tree, const Device& device, std::vector<PlanRow>* rows)
    : is_addressed_(device.is_addressed()) {
  std::map<int, Fusion> fusions = device.fuse(tree, rows != nullptr);
  std::vector<int> order = unfused_order(tree, fusions);
  const std::map<int, int> stand_ins = drop_repeats(tree, fusions, order);
  const auto operands_of = [&](int index) {
    const Node& node = tree.nodes[index];
    const auto fused = fusions.find(index);
    std::vector<int> operands =
        fused != fusions.end() ? fused->second.inputs : std::vector{node.left, node.right};
    std::erase(operands, -1);
    for (int& operand : operands) operand = stand_ins.contains(operand) ? stand_ins.at(operand) : operand;
    return operands;
  };
  std::optional<Arena> arena;  // most programs have one step, and need none
  std::map<int, Place> alive;
  std::map<int, int> readers;  // that are still to come
  if (order.size() > 1) {
    arena.emplace();
    for (int index : order) {
      for (int operand : operands_of(index)) ++readers[operand];
    }
  }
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
    const std::vector<int> operands = operands_of(index);
    const size_t first_row = rows ? rows->size() : 0;
    if (const auto fused = fusions.find(index); fused != fusions.end()) {
      instruction.task = std::move(fused->second.task);
      if (rows) rows->insert(rows->end(), fused->second.rows.begin(), fused->second.rows.end());
    } else {
      instruction.task = device.compile(tree.step(index));
      if (rows && !node.repeats.never()) rows->push_back(row_for(tree, index, instruction.task->report()));
    }
    for (size_t i = first_row; rows && i < rows->size(); ++i) (*rows)[i].live_bytes += arena_bytes_;
    cycles_ += instruction.task->cycles;

    instruction.places.reserve(operands.size() + 1);
    for (int operand : operands) {
      if (operand < tree.inputs) {
        instruction.places.push_back({Place::Input, operand, {}, 0, 0});
      } else {
        Place& place = instruction.places.emplace_back(alive.at(operand));
        if ((place.is_last_use = --readers[operand] == 0)) arena->release(place.offset, tree.bytes(operand));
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
      if (place.is_last_use) workspace.release(place);
    }
    since_poll += task->cycles;
  }
}

}  // namespace fasteinsum
