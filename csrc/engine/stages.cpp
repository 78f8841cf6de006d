#include "engine/stages.h"

#include <numeric>

#include "cpu/costs.h"
#include "engine/planning.h"

namespace fasteinsum {
namespace {

// Each gradient of a stage is a program of its own, so with more operands they would repeat too much work.
constexpr size_t kMostJoinedOperands = 4;
constexpr double kLeastProductsToJoin = 1 << 17;  // below which pricing takes longer than many runs
constexpr double kLeastGainOfJoining = 1.05;

// An operand's labels once its diagonals are taken: each where it first stood.
Labels without_repeats(const Labels& term) {
  Labels labels;
  for (int label : term) {
    if (!ranges::count(labels, label)) labels.push_back(label);
  }
  return labels;
}

// An operand of a stage, or its result.
struct Value {
  Properties properties;
  Sizes sizes, strides;
  bool is_held_anyway = false;  // saving it takes no memory that the original would not hold

  Operand operand() const { return {properties, sizes, strides}; }
};

Value dense_value(Element type, Sizes sizes, bool learns) {
  Sizes strides = contiguous_strides(sizes);
  return {{.type = type, .learns = learns}, std::move(sizes), std::move(strides)};
}

// The stage that does the work of both. The child's result is the parent's operand at `position`.
Stage joined(const Stage& parent, const Stage& child, int position) {
  const Labels& link = parent.expression.terms[position];
  Stage both = {{{}, parent.expression.rank, 0}, child.operands, {}};
  for (Labels term : child.expression.terms) {
    for (int& label : term)
      label = label < child.expression.rank ? link[label] : parent.expression.label_count + label;
    both.expression.terms.push_back(std::move(term));
  }
  const int from_child = child.operands.size(), from_parent = parent.operands.size(),
            count = from_child + from_parent - 1;
  for (int i = 0; i < from_parent; ++i) {
    if (i == position) continue;
    both.expression.terms.push_back(parent.expression.terms[i]);
    both.operands.push_back(parent.operands[i]);
  }
  const auto of_child = [&](int tensor) {
    return tensor < from_child ? tensor : tensor - from_child + count;
  };
  const auto of_parent = [&](int tensor) {
    const int first_of_parents_steps = count + child.path.size();
    if (tensor == position) return first_of_parents_steps - 1;
    return tensor < from_parent ? from_child + tensor - (tensor > position)
                                : tensor - from_parent + first_of_parents_steps;
  };
  for (const auto& [left, right] : child.path) both.path.push_back({of_child(left), of_child(right)});
  for (const auto& [left, right] : parent.path) both.path.push_back({of_parent(left), of_parent(right)});
  Labels output(parent.expression.rank);
  std::iota(output.begin(), output.end(), 0);
  both.expression = renumbered(std::move(both.expression.terms), output);
  return both;
}

class Joiner {
 public:
  Joiner(Plan& plan, const Binding& binding, std::span<const Operand> operands, const Request& request)
      : plan_(plan), binding_(binding), inputs_(operands.size()) {
    request_ = {.hardware = request.hardware,
                .threads = request.threads,
                .type = plan.type,
                .may_view = false,
                .leeway = plan.leeway};
    for (size_t i = 0; i < operands.size(); ++i) add_input(plan.expression->terms[i], operands[i], i);
    for (const Stage& stage : plan.stages) {
      Sizes sizes = sizes_in(stage);
      sizes.resize(stage.expression.rank);
      values_.push_back(dense_value(plan.type, std::move(sizes), learns_any(stage, -1)));
    }
  }

  void join() {
    std::vector<Stage>& stages = plan_.stages;
    std::vector<bool> is_absorbed(stages.size());
    for (Stage& parent : stages) {
      for (size_t position = 0; position < parent.operands.size(); ++position) {
        const int child = parent.operands[position] - inputs_;
        if (child < 0 || !try_joining(parent, stages[child], position)) continue;
        is_absorbed[child] = true;
        position = -1;  // its operands are others now
      }
    }
    std::vector<int> numbers(inputs_);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::vector<Stage> kept;
    for (size_t i = 0; i < stages.size(); ++i) {
      numbers.push_back(inputs_ + kept.size());
      if (is_absorbed[i]) continue;
      for (int& operand : stages[i].operands) operand = numbers[operand];
      kept.push_back(std::move(stages[i]));
    }
    stages = std::move(kept);
  }

 private:
  void add_input(const Labels& term, const Operand& operand, size_t index) {
    Value value = {operand, {}, {}, !plan_.original.is_known || plan_.original.saves_view[index]};
    value.properties.twin = -1;
    for (int label : without_repeats(term)) {
      value.sizes.push_back(operand.sizes[ranges::find(term, label) - term.begin()]);
      value.strides.push_back(0);
      for (size_t axis = 0; axis < term.size(); ++axis)
        value.strides.back() += term[axis] == label ? operand.strides[axis] : 0;
    }
    values_.push_back(std::move(value));
  }

  std::vector<Operand> operands_of(const Stage& stage) const {
    std::vector<Operand> operands;
    for (int value : stage.operands) operands.push_back(values_[value].operand());
    for (Operand& operand : operands) operand.learns = false;  // which no program depends on
    return operands;
  }

  Sizes sizes_in(const Stage& stage) const {
    Sizes sizes;
    bind_sizes(stage.expression, operands_of(stage), sizes);
    return sizes;
  }

  bool learns_any(const Stage& stage, int except) const {
    for (int i = 0; i < std::ssize(stage.operands); ++i) {
      if (i != except && values_[stage.operands[i]].properties.learns) return true;
    }
    return false;
  }

  double products_in(const Stage& stage) const {
    const Sizes sizes = sizes_in(stage);
    return std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies());
  }

  bool try_joining(Stage& parent, const Stage& child, int position) const {
    const bool has_sum_alone = std::min(parent.operands.size(), child.operands.size()) == 1;
    if (has_sum_alone || parent.operands.size() + child.operands.size() - 1 > kMostJoinedOperands ||
        products_in(parent) + products_in(child) < kLeastProductsToJoin)
      return false;
    Stage both = joined(parent, child, position);
    if (held_bytes(both) > held_bytes(parent) + held_bytes(child)) return false;
    const Value& link = values_[parent.operands[position]];
    const double keeping = binding_.device_for(request_)->price_keeping(link.operand().bytes());
    const double apart = cycles_of(parent) + cycles_of(child) + keeping * (1 + link.properties.learns);
    if (kLeastGainOfJoining * cycles_of(both) >= apart) return false;
    parent = std::move(both);
    return true;
  }

  // An operand is saved if another one learns.
  double held_bytes(const Stage& stage, bool only_copies = false) const {
    double bytes = 0;
    for (int i = 0; i < std::ssize(stage.operands); ++i) {
      const Value& value = values_[stage.operands[i]];
      const bool counts = !value.is_held_anyway && (!only_copies || stage.operands[i] < inputs_);
      if (counts && learns_any(stage, i)) bytes += value.operand().bytes();
    }
    return bytes;
  }

  // Of forward and backward.
  double cycles_of(const Stage& stage) const {
    const std::vector<Operand> operands = operands_of(stage);
    const Sizes sizes = sizes_in(stage);
    const Value cotangent =
        dense_value(plan_.type, {sizes.begin(), sizes.begin() + stage.expression.rank}, false);
    double cycles =
        price(stage.expression, operands, stage.path) + held_bytes(stage, true) * cpu::cost::kMemoryByte;
    for (int i = 0; i < std::ssize(operands); ++i) {
      if (!values_[stage.operands[i]].properties.learns) continue;
      Labels varying;
      for (size_t axis = 0; axis < operands[i].sizes.size(); ++axis) {
        if (operands[i].sizes[axis] != 1) varying.push_back(stage.expression.terms[i][axis]);
      }
      std::vector<Operand> factors = operands;
      factors.erase(factors.begin() + i);
      factors.insert(factors.begin(), cotangent.operand());
      cycles +=
          price(gradient_expression(stage.expression, i, varying), factors, gradient_path(stage.path, i));
    }
    return cycles;
  }

  double price(const Expression& expression, std::span<const Operand> operands, const Path& path) const {
    Request request = request_;
    request.result_order = ResultOrder::Preferred;
    request.original_path = path;
    return plan_part(binding_, expression, operands, request)->program->cycles();
  }

  Plan& plan_;
  const Binding& binding_;
  const int inputs_;
  Request request_;
  std::vector<Value> values_;  // the operands, and then the stages' results
};

}  // namespace

std::vector<Stage> split_into_stages(const Expression& expression, std::span<const Operand> operands,
                                     const Path& path) {
  Labels output(expression.rank);
  std::iota(output.begin(), output.end(), 0);
  if (path.empty()) return {{renumbered({without_repeats(expression.terms[0])}, output), {0}, {}}};

  std::vector<Labels> labels = labels_along(expression, operands, path);
  Holders holders(expression);
  for (size_t i = 0; i < operands.size(); ++i) {
    for (int label : labels[i]) holders.add(label);
  }
  std::vector<Stage> stages;
  // Where each tensor of the path stands among the operands and the stages' results.
  std::vector<int> places(labels.size());
  const auto add_stage = [&](Expression step, std::vector<int> inputs) {
    Path own = left_to_right(inputs.size());
    stages.push_back({std::move(step), std::move(inputs), std::move(own)});
    return operands.size() + stages.size() - 1;
  };
  for (int i = 0; i < int(operands.size()); ++i) {
    Labels shared = labels[i];
    labels[i] = without_repeats(expression.terms[i]);
    places[i] = i;
    // As a stage of its own, a sum within one operand leaves less to save for backward.
    if (std::erase_if(shared, [&](int label) { return holders.is_finished(label); }) == 0) continue;
    places[i] = add_stage(renumbered({labels[i]}, shared), {i});
    labels[i] = shared;
  }
  for (size_t i = 0; i < path.size(); ++i) {
    const auto [left, right] = path[i];
    const Labels& kept = i + 1 == path.size() ? output : labels[operands.size() + i];
    places[operands.size() + i] =
        add_stage(renumbered({labels[left], labels[right]}, kept), {places[left], places[right]});
  }
  return stages;
}

void join_stages(Plan& plan, const Binding& binding, std::span<const Operand> operands,
                 const Sizes& label_sizes, const Request& request) {
  const bool is_empty = ranges::count(label_sizes, 0) > 0;
  if (operands.size() > 2 && !is_empty && ranges::any_of(operands, [](const Operand& x) { return x.learns; }))
    Joiner(plan, binding, operands, request).join();
}

}  // namespace fasteinsum
