#include "core/program.h"

#include <optional>
#include <set>

#include "core/slices.h"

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

}  // namespace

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

// Turns each node into an instruction, and keeps account of the intermediates that are alive.
class Program::Builder {
 public:
  Builder(Program& program, const Tree& tree, const Device& device, std::vector<PlanRow>* rows)
      : program_(program),
        tree_(tree),
        device_(device),
        rows_(rows),
        fusions_(device.fuse(tree, rows != nullptr)) {}

  void build() {
    std::vector<int> order = unfused_order(tree_, fusions_);
    stand_ins_ = drop_repeats(tree_, fusions_, order);
    if (order.size() > 1) count_readers(order);
    program_.instructions_.reserve(order.size());
    for (int node : order) add_instruction(node);
  }

 private:
  std::vector<int> operands_of(int index) const {
    const Node& node = tree_.nodes[index];
    const auto fused = fusions_.find(index);
    std::vector<int> operands =
        fused != fusions_.end() ? fused->second.inputs : std::vector{node.left, node.right};
    std::erase(operands, -1);
    for (int& operand : operands) {
      if (stand_ins_.contains(operand)) operand = stand_ins_.at(operand);
    }
    return operands;
  }

  void count_readers(const std::vector<int>& order) {
    arena_.emplace();
    for (int node : order) {
      for (int operand : operands_of(node)) ++readers_to_come_[operand];
    }
  }

  // The result takes its place before the operands give up theirs, so the two never overlap.
  void add_instruction(int node) {
    const Place result = place_result(node);
    const std::vector<int> operands = operands_of(node);
    Instruction instruction = {compile(node), {}};
    instruction.places.reserve(operands.size() + 1);
    for (int operand : operands) instruction.places.push_back(read(operand));
    instruction.places.push_back(result);
    program_.cycles_ += instruction.task->cycles;
    program_.needs_.cover({.of_tasks = instruction.task->memory});
    program_.instructions_.push_back(std::move(instruction));
  }

  Place place_result(int node) {
    Place place = {Place::Result, int(program_.instructions_.size()), tree_.nodes[node].type,
                   tree_.elements(node), 0};
    if (node == tree_.root) return place;
    place.kind = Place::Intermediate;
    place.offset = arena_->take(tree_.bytes(node));
    alive_.emplace(node, place);
    program_.needs_.arena_bytes = arena_->size();
    program_.cycles_ += device_.price_keeping(tree_.bytes(node));
    return place;
  }

  Place read(int operand) {
    if (operand < tree_.inputs) return {Place::Input, operand, {}, 0, 0};
    Place place = alive_.at(operand);
    place.is_last_use = --readers_to_come_[operand] == 0;
    if (place.is_last_use) arena_->release(place.offset, tree_.bytes(operand));
    return place;
  }

  std::unique_ptr<const Task> compile(int node) {
    if (const auto fused = fusions_.find(node); fused != fusions_.end()) {
      for (const PlanRow& row : fused->second.rows) describe(row);
      return std::move(fused->second.task);
    }
    std::unique_ptr<const Task> task = device_.compile(tree_.step(node));
    if (rows_ && !tree_.nodes[node].repeats.never()) describe(row_for(tree_, node, task->report()));
    return task;
  }

  void describe(PlanRow row) {
    row.live_bytes += program_.arena_bytes();
    rows_->push_back(std::move(row));
  }

  Program& program_;
  const Tree& tree_;
  const Device& device_;
  std::vector<PlanRow>* rows_;
  std::map<int, Fusion> fusions_;
  std::map<int, int> stand_ins_, readers_to_come_;
  std::map<int, Place> alive_;
  std::optional<Arena> arena_;  // most programs have one step, and need none
};

Program::Program(const Tree& tree, const Device& device, std::vector<PlanRow>* rows)
    : is_addressed_(device.is_addressed()) {
  Builder(*this, tree, device, rows).build();
  needs_.intermediates = instructions_.size() - 1;
}

Program::Program(std::unique_ptr<const Slices> slices, double cycles)
    : slices_(std::move(slices)),
      is_addressed_(slices_->programs(0).slice.is_addressed()),
      needs_(slices_->needs()),
      cycles_(cycles) {}

Program::Program() = default;
Program::Program(Program&&) = default;
Program& Program::operator=(Program&&) = default;
Program::~Program() = default;

void Program::list_kernels(std::vector<std::string>& names) const {
  if (slices_) return slices_->programs(0).slice.list_kernels(names);
  for (const Instruction& instruction : instructions_) instruction.task->list_kernels(names);
}

void Program::run(const Buffer* inputs, const Buffer& result, Workspace& workspace,
                  const Context& context) const {
  if (slices_) return slices_->run(inputs, result, workspace, context, 0, slices_->grid().count());
  double since_poll = 0;
  for (const auto& [task, places] : instructions_) {
    if (since_poll >= kCyclesWorthAPoll) {
      if (context.should_stop()) return;
      since_poll = 0;
    }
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
