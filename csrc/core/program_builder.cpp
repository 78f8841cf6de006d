#include "core/program_builder.h"

#include <optional>
#include <set>

namespace fasteinsum {
namespace {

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
         ranges::equal(a.dims, b.dims);
}

// One tensor given twice may be summed twice. Drops from `order` each node that repeats an earlier one, and
// returns those that stand in for them.
std::map<int, int> drop_repeats(const Tree& tree, const std::map<int, Fusion>& fusions,
                                std::vector<int>& order) {
  std::map<int, int> stand_ins;
  if (ranges::none_of(tree.nodes, [](const Node& node) { return node.twin >= 0; })) return stand_ins;
  const auto source = [&](int node) {
    return node < 0 ? node : stand_ins.contains(node) ? stand_ins[node] : tree.first_twin(node);
  };
  const auto sources = [&](int node) {
    return std::pair(source(tree.nodes[node].left), source(tree.nodes[node].right));
  };
  std::vector<int> kept;
  for (int node : order) {
    const auto same = ranges::find_if(kept, [&](int earlier) {
      return node != tree.root && !fusions.contains(node) && !fusions.contains(earlier) &&
             sources(earlier) == sources(node) && is_same_work(tree.step(earlier), tree.step(node));
    });
    if (same == kept.end())
      kept.push_back(node);
    else
      stand_ins[node] = *same;
  }
  order = kept;
  return stand_ins;
}

// Places intermediates in one block of memory, reusing the space of dead ones.
class Arena {
 public:
  // The offset of the smallest gap with room.
  int64_t take(int64_t bytes) {
    bytes = round_up(bytes, kAlignment);
    const auto [room, offset] = *by_size_.lower_bound({bytes, 0});
    remove(offset);
    if (room > bytes) insert(offset + bytes, room - bytes);
    size_ = std::max(size_, offset + bytes);
    return offset;
  }

  void release(int64_t offset, int64_t bytes) {
    bytes = round_up(bytes, kAlignment);
    if (gaps_.contains(offset + bytes)) bytes += remove(offset + bytes);
    if (auto before = gaps_.lower_bound(offset); before != gaps_.begin()) {
      const auto [start, room] = *--before;
      if (start + room == offset) bytes += remove(offset = start);
    }
    insert(offset, bytes);
  }

  int64_t size() const { return size_; }

 private:
  static constexpr int64_t kAlignment = 64;

  void insert(int64_t offset, int64_t bytes) {
    gaps_[offset] = bytes;
    by_size_.insert({bytes, offset});
  }
  int64_t remove(int64_t offset) {
    const int64_t bytes = gaps_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  std::map<int64_t, int64_t> gaps_ = {{0, INT64_MAX}};
  std::set<std::pair<int64_t, int64_t>> by_size_ = {{INT64_MAX, 0}};
  int64_t size_ = 0;
};

}  // namespace

int ProgramBuilder::add(std::unique_ptr<const Task> task, std::vector<int> operands, Element type,
                        int64_t elements) {
  for (int operand : operands) {
    if (operand >= inputs_) ++nodes_[operand - inputs_].readers_to_come;
  }
  const Place place = {Place::Intermediate, int(nodes_.size()), type, elements, 0};
  nodes_.push_back({std::move(task), std::move(operands), place, rows_ ? rows_->size() : 0});
  return inputs_ + place.index;
}

int ProgramBuilder::add_tree(const Tree& tree, std::span<const int> given) {
  std::map<int, Fusion> fusions = device_.fuse(tree, rows_ != nullptr);
  std::vector<int> order = unfused_order(tree, fusions), values(tree.nodes.size());
  const std::map<int, int> stand_ins = drop_repeats(tree, fusions, order);
  for (int input = 0; input < tree.inputs; ++input) values[input] = given.empty() ? input : given[input];
  for (int index : order) {
    const Node& node = tree.nodes[index];
    std::unique_ptr<const Task> task;
    std::vector<int> operands;
    if (const auto fused = fusions.find(index); fused != fusions.end()) {
      task = std::move(fused->second.task);
      operands = fused->second.inputs;
      if (rows_) rows_->insert(rows_->end(), fused->second.rows.begin(), fused->second.rows.end());
    } else {
      task = device_.compile(tree.step(index));
      operands = {node.left, node.right, node.addend};
      if (rows_ && !node.repeats.never()) rows_->push_back(row_for(tree, index, task->report()));
    }
    std::erase(operands, -1);
    for (int& operand : operands)
      operand = values[stand_ins.contains(operand) ? stand_ins.at(operand) : operand];
    values[index] = add(std::move(task), std::move(operands), node.type, tree.elements(index));
  }
  return values[tree.root];
}

Program ProgramBuilder::finish(std::span<const int> more_results) {
  for (int buffer = inputs_; int value : more_results)
    nodes_[value - inputs_].place = {Place::Input, buffer++, {}, 0, 0};
  nodes_.back().place.kind = Place::Result;

  Program program;
  program.is_addressed_ = device_.is_addressed();
  program.needs_.intermediates = nodes_.size() - 1;
  program.instructions_.reserve(nodes_.size());
  std::optional<Arena> arena;  // most programs have one node, and need none
  if (nodes_.size() > 1) arena.emplace();
  const auto read = [&](int operand) -> Place {
    if (operand < inputs_) return {Place::Input, operand, {}, 0, 0};
    Pending& source = nodes_[operand - inputs_];
    Place place = source.place;
    place.is_last_use = --source.readers_to_come == 0 && place.kind == Place::Intermediate;
    if (place.is_last_use) arena->release(place.offset, source.bytes());
    return place;
  };
  for (size_t row = first_row_; Pending& node : nodes_) {
    // The result takes its place before the operands give up theirs, so the two never overlap.
    if (node.place.kind == Place::Intermediate) {
      node.place.offset = arena->take(node.bytes());
      program.needs_.arena_bytes = arena->size();
      program.cycles_ += device_.price_keeping(node.bytes());
    }
    for (; row < node.end_of_rows; ++row) (*rows_)[row].live_bytes += program.arena_bytes();
    program.cycles_ += node.task->cycles;
    program.needs_.cover({.of_tasks = node.task->memory});
    std::vector<Place> places;
    places.reserve(node.operands.size() + 1);
    for (int operand : node.operands) places.push_back(read(operand));
    places.push_back(node.place);
    program.instructions_.push_back({std::move(node.task), std::move(places)});
  }
  return program;
}

}  // namespace fasteinsum
