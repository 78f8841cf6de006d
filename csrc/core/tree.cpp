#include "core/tree.h"

namespace fasteinsum {
namespace {

// More products than any machine finishes, and few enough that byte counts fit in int64_t.
constexpr double kMostProducts = 0x1p58;

class Grower {
 public:
  Grower(const Expression& expression, const Sizes& sizes, TreeOptions options)
      : rank_(expression.rank), type_(options.working), options_(options), holders_(expression) {
    tree_.sizes = sizes;
    tree_.semiring = options.semiring;
    tree_.nodes.reserve(2 * expression.terms.size());
  }

  void add_input(const Labels& term, const Operand& operand) {
    Node node(operand, {});
    node.fixed = true;
    node.axes.reserve(term.size());
    for (size_t axis = 0; axis < term.size(); ++axis) {
      if (operand.sizes[axis] == 1 || operand.strides[axis] == 0) continue;
      const auto same = ranges::find(node.axes, term[axis], &Axis::label);
      if (same == node.axes.end())
        node.axes.push_back({term[axis], operand.strides[axis]});
      else
        same->stride += operand.strides[axis];
    }
    std::erase_if(node.axes, [](const Axis& axis) { return axis.stride == 0; });  // a diagonal's may cancel
    for (const Axis& axis : node.axes) holders_.add(axis.label);
    if (operand.negated) repeats_.multiply(-1);
    tree_.inputs = tree_.add(std::move(node)) + 1;
  }

  void add_addend() {
    if (options_.addend_strides.empty()) return;
    Node node({options_.result}, result_axes(options_.addend_strides));
    std::erase_if(node.axes, [](const Axis& axis) { return axis.stride == 0; });
    node.fixed = true;
    addend_ = tree_.add(std::move(node));
    tree_.inputs = addend_ + 1;
  }

  // For after all inputs have been added. Returns the node that stands for this one.
  int write_out_sums(int input, const Labels& term, const Operand& operand) {
    std::vector<Axis> axes = tree_.nodes[input].axes;
    for (size_t axis = 0; axis < term.size(); ++axis) {
      const int label = term[axis];
      const bool is_missing = is_expanded(operand, axis) && !ranges::count(axes, label, &Axis::label);
      if (label < rank_ || !is_missing || holders_.count(label) == 0) continue;
      axes.push_back({label, 0});
      holders_.add(label);
    }
    if (axes.size() == tree_.nodes[input].axes.size()) return input;
    return tree_.add({{type_}, std::move(axes), readable(input, input)});
  }

  // With an empty sum, no operand has a say in the result.
  Tree finish_empty(size_t inputs, std::span<const int64_t> result_strides) {
    tree_.inputs = inputs;
    tree_.nodes.assign(inputs, {{options_.result}, {}});
    add_addend();
    tree_.root = tree_.add({{options_.result}, result_axes(result_strides), 0});
    tree_.nodes[tree_.root].addend = addend_;
    for (Node& node : tree_.nodes) node.fixed = true;
    tree_.nodes[tree_.root].repeats = {0, 0};
    tree_.nodes[tree_.root].scaled = options_.scaled;
    return std::move(tree_);
  }

  // `node_of` has a node for each operand. `summed` has the operands and steps that must add to zero.
  Tree finish(std::vector<int> node_of, PathSpan path, const std::vector<bool>& summed,
              std::span<const int64_t> result_strides) {
    const auto is_summed = [&](size_t tensor) { return tensor < summed.size() && summed[tensor]; };
    // A summed label along which nothing varies only multiplies.
    for (size_t label = rank_; label < tree_.sizes.size(); ++label)
      repeats_.multiply(holders_.count(label) == 0 ? tree_.sizes[label] : 1);
    int last = 0;
    if (path.empty()) {
      last = add_step(readable(0, 0), -1, false);
    } else {
      for (size_t operand = 0; int& node : node_of) {
        const bool adds_to_zero = is_summed(operand++);
        if (has_lone_label(node) || adds_to_zero) node = add_step(readable(node, node), -1, adds_to_zero);
      }
      for (const auto& pair : path) {
        const int left = node_of[pair[0]], right = node_of[pair[1]];
        const int first = readable(left, right);
        node_of.push_back(last = add_step(first, readable(right, left), is_summed(node_of.size())));
      }
    }
    // No factor comes after the last step, so what underflows there is below the result's last place.
    if (options_.checks_range) tree_.nodes[last].check = RangeCheck::Overflow;
    tree_.nodes[last].adds_to_zero |= options_.zeros == TreeOptions::OfLastStep;
    // The best of equal terms is that term.
    const bool counts_terms =
        tree_.semiring == Semiring::Plain ? type_ != Element::Bool : tree_.semiring == Semiring::Log;
    if (counts_terms) tree_.nodes[last].repeats = repeats_;

    std::vector<Axis> axes = result_axes(result_strides);
    if (axes.size() > tree_.nodes[last].axes.size()) {
      // Sums are rounded once: before they are repeated, unless something is still to be added to them.
      const bool adds_more = options_.scaled || addend_ >= 0;
      tree_.nodes[last].type = !adds_more ? options_.result : is_half(type_) ? Element::F32 : type_;
      last = tree_.add({{type_}, {}, last});
    }
    tree_.nodes[last].axes = std::move(axes);
    tree_.nodes[last].type = options_.result;
    tree_.nodes[last].fixed = true;
    tree_.nodes[last].scaled = options_.scaled;
    tree_.nodes[last].addend = addend_;
    tree_.root = last;
    return std::move(tree_);
  }

 private:
  std::vector<Axis> result_axes(std::span<const int64_t> strides) const {
    std::vector<Axis> axes;
    axes.reserve(rank_);
    for (int label = 0; label < rank_; ++label) {
      if (tree_.sizes[label] > 1) axes.push_back({label, strides[label]});
    }
    return axes;
  }

  bool has_lone_label(int node) const {
    return ranges::any_of(tree_.nodes[node].axes,
                          [&](const Axis& axis) { return holders_.is_finished(axis.label); });
  }

  // Kernels read two operands of one type, and widen 16-bit floats themselves.
  int readable(int node, int partner) {
    const Element type = tree_.nodes[node].type;
    const bool widened = is_half(type) && type_ == Element::F32 && tree_.nodes[partner].type == type &&
                         tree_.semiring == Semiring::Plain;
    if (type == type_ || widened) return node;
    return tree_.add({{type_}, tree_.nodes[node].axes, node});
  }

  int add_step(int left, int right, bool adds_to_zero) {
    Node node({type_}, {}, left, right);
    node.adds_to_zero = adds_to_zero;
    if (options_.checks_range) node.check = right < 0 ? RangeCheck::Overflow : RangeCheck::Both;
    node.axes = right < 0 ? tree_.nodes[left].axes
                          : holders_.merge(tree_.nodes[left].axes, tree_.nodes[right].axes, &Axis::label);
    double products = 1;
    for (const Axis& axis : node.axes) products *= tree_.sizes[axis.label];
    if (products > kMostProducts) throw Mistake("one step would take more than 2^58 multiplications");
    std::erase_if(node.axes, [&](const Axis& axis) { return holders_.is_finished(axis.label); });
    return tree_.add(std::move(node));
  }

  Tree tree_;
  int rank_;
  Element type_;
  TreeOptions options_;
  Holders holders_;
  Repeats repeats_;
  int addend_ = -1;
};

Semiring semiring_of(const Step& step, Semiring of_tree) {
  if (ranges::any_of(step.dims, &Dim::is_summed)) return of_tree;
  const Element from = step.element[kLeft];
  const bool has_infinity = is_integer(from) && has_semiring(from, of_tree) &&
                            (of_tree == Semiring::MinPlus || !(step.is_unsigned || from == Element::U8));
  if (step.unary && has_infinity && from != step.element[kResult]) return of_tree;
  if (step.unary && step.repeats.once()) return Semiring::Plain;  // a copy is the same in all
  return of_tree == Semiring::Log ? Semiring::MaxPlus : of_tree;  // and so is a product in these two
}

// Real times complex is a real step, with one more dimension for the two parts.
void take_parts_apart(Step& step) {
  Dim parts = {2, {}};
  for (Side side : kSides) {
    if (!is_complex(step.element[side])) continue;
    step.element[side] = real_of(step.element[side]);
    parts.stride[side] = 1;
    for (Dim& dim : step.dims) dim.stride[side] *= 2;
  }
  step.dims.push_back(parts);
}

}  // namespace

int Tree::add(Node node) {
  nodes.push_back(std::move(node));
  return nodes.size() - 1;
}

int Tree::split_label(int label, int64_t size) {
  const int inner = sizes.size();
  split_from.push_back(label_in_expression(label));
  sizes[label] /= size;
  sizes.push_back(size);
  for (Node& node : nodes) {
    const auto outer = ranges::find(node.axes, label, &Axis::label);
    if (outer == node.axes.end()) continue;
    const int64_t stride = outer->stride;
    outer->stride *= size;
    node.axes.insert(outer + 1, {inner, stride});
  }
  return inner;
}

int Tree::label_in_expression(int label) const {
  const int first_added = sizes.size() - split_from.size();
  return label < first_added ? label : split_from[label - first_added];
}

int Tree::larger_operand(int index) const {
  const Node& node = nodes[index];
  return node.right >= 0 && elements(node.right) > elements(node.left) ? node.right : node.left;
}

Step Tree::step(int index) const {
  static const Node kAbsent = {};
  const Node &node = nodes[index], &left = nodes[node.left],
             &right = node.right < 0 ? kAbsent : nodes[node.right],
             &addend = node.addend < 0 ? kAbsent : nodes[node.addend];
  Step step;
  step.unary = node.right < 0;
  step.element = {left.type, step.unary ? left.type : right.type, node.type};
  step.conjugated = {left.conjugated, right.conjugated};
  step.repeats = node.repeats;
  step.whole_bytes = {left.whole_bytes, right.whole_bytes, node.whole_bytes};
  for (const auto& [label, stride] : node.axes)
    step.dims.push_back(
        {sizes[label], {left.stride_of(label), right.stride_of(label), stride}, addend.stride_of(label)});
  for (const auto& [label, stride] : left.axes) {
    if (node.stride_of(label) == 0) step.dims.push_back({sizes[label], {stride, right.stride_of(label), 0}});
  }
  step.scaled = node.scaled;
  step.has_addend = node.addend >= 0;
  step.adds_to_zero = node.adds_to_zero;
  step.check = node.check;
  step.is_unsigned = step.unary && left.is_unsigned && left.type != node.type && left.type != Element::U8;
  step.twins = !step.unary && first_twin(node.left) == first_twin(node.right);
  if (semiring != Semiring::Plain) step.semiring = semiring_of(step, semiring);
  if (is_complex(step.element[kLeft]) != is_complex(step.element[kRight])) take_parts_apart(step);
  fuse(step.dims);
  return step;
}

int64_t Tree::elements(int node) const {
  int64_t count = 1;
  for (const Axis& axis : nodes[node].axes) count *= sizes[axis.label];
  return count;
}

std::vector<int> Tree::order() const {
  if (int(nodes.size()) == inputs + 1) return {root};
  std::vector<int> reversed, pending = {root};
  while (!pending.empty()) {
    const int node = pending.back();
    pending.pop_back();
    reversed.push_back(node);
    for (int child : {nodes[node].left, nodes[node].right}) {
      if (child >= inputs) pending.push_back(child);
    }
  }
  ranges::reverse(reversed);
  return reversed;
}

void Tree::lay_out_densely(int node) {
  int64_t stride = 1;
  for (auto axis = nodes[node].axes.rbegin(); axis != nodes[node].axes.rend(); ++axis) {
    axis->stride = stride;
    stride *= sizes[axis->label];
  }
}

Tree grow_tree(const Expression& expression, std::span<const Operand> operands, const Sizes& sizes,
               PathSpan path, TreeOptions options, std::span<const int64_t> result_strides) {
  Grower grower(expression, sizes, options);
  if (ranges::count(sizes, 0)) return grower.finish_empty(operands.size(), result_strides);
  for (size_t i = 0; i < operands.size(); ++i) grower.add_input(expression.terms[i], operands[i]);
  grower.add_addend();
  std::vector<int> nodes;
  nodes.reserve(2 * operands.size());
  for (size_t i = 0; i < operands.size(); ++i)
    nodes.push_back(options.writes_out_sums ? grower.write_out_sums(i, expression.terms[i], operands[i]) : i);
  const bool has_inner_sums =
      options.zeros == TreeOptions::OfSums && expression.label_count > expression.rank;
  return grower.finish(std::move(nodes), path,
                       has_inner_sums ? find_sums(expression, operands, path) : std::vector<bool>(),
                       result_strides);
}

std::optional<Step> only_step(const Expression& expression, std::span<const Operand> operands,
                              const Sizes& sizes, const TreeOptions& options,
                              std::span<const int64_t> result_strides) {
  const auto is_usual = [&](const Operand& operand) {
    return operand.type == options.result && !operand.negated;
  };
  std::optional<Step> step;
  if (operands.size() != 2 || !ranges::all_of(operands, is_usual) || options.semiring != Semiring::Plain ||
      sizes.size() > Dims::kCapacity)
    return step;
  Dims by_label;
  double products = 1;
  for (int label = 0; int64_t size : sizes) {
    const bool is_kept = label < expression.rank;
    by_label.push_back({size,
                        {0, 0, is_kept ? result_strides[label] : 0},
                        is_kept && !options.addend_strides.empty() ? options.addend_strides[label] : 0});
    products *= size;
    ++label;
  }
  for (Side side : {kLeft, kRight}) {
    for (size_t axis = 0; axis < operands[side].sizes.size(); ++axis) {
      if (is_expanded(operands[side], axis)) return step;
      if (operands[side].sizes[axis] > 1)
        by_label[expression.terms[side][axis]].stride[side] += operands[side].strides[axis];
    }
  }
  const auto is_odd = [](const Dim& dim) {
    return dim.size > 1 && dim.in(kLeft) + dim.in(kRight) + dim.in(kResult) < 2;
  };
  if (products == 0 || products > kMostProducts || ranges::any_of(by_label, is_odd)) return step;

  step.emplace();
  step->element = {options.result, options.result, options.result};
  step->conjugated = {operands[kLeft].conjugated, operands[kRight].conjugated};
  step->scaled = options.scaled;
  step->has_addend = !options.addend_strides.empty();
  step->adds_to_zero = options.zeros == TreeOptions::OfLastStep;
  step->twins = operands[kRight].twin == 0;
  for (const Dim& dim : by_label) {
    if (dim.size > 1) step->dims.push_back(dim);
  }
  fuse(step->dims);
  return step;
}

PlanRow row_for(const Tree& tree, int node, const StepReport& report) {
  PlanRow row;
  static_cast<StepReport&>(row) = report;
  for (int tensor : {tree.nodes[node].left, tree.nodes[node].right, node}) {
    if (tensor < 0) continue;
    std::vector<Axis> axes = tree.nodes[tensor].axes;
    ranges::stable_sort(axes, std::greater{}, &Axis::distance);
    Labels& labels = row.terms.emplace_back();
    for (const Axis& axis : axes) {
      const int label = tree.label_in_expression(axis.label);
      if (!ranges::count(labels, label)) labels.push_back(label);
    }
  }
  const Step step = tree.step(node);
  row.is_complex = is_complex(step.element[kLeft]);
  int i = 0;
  for (auto role : {&Dim::is_batch, &Dim::is_row, &Dim::is_column, &Dim::is_summed})
    row.batch_m_n_k[i++] = volume(select(step.dims, role));
  const int multiplies = !step.unary, adds = row.batch_m_n_k[3] > 1;
  row.flops = double(volume(step.dims)) * (row.is_complex ? 6 * multiplies + 2 * adds : multiplies + adds);
  return row;
}

}  // namespace fasteinsum
