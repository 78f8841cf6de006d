#include "core/layouts.h"

#include <tuple>

namespace fasteinsum {
namespace {

// Outermost first. The result of "bij,bjk" is bik as a Product, bki when Transposed, and ikb with
// BatchInside.
enum class AxisOrder {
  Product,      // batch, left, right: what a matrix product writes
  Transposed,   // batch, right, left
  BatchInside,  // for vectors across the batch
  LikeOperand,  // the larger operand's order, inside the other's labels
  ByLabel,      // as torch.einsum would
  SumsInside,   // for the reader: its batch, its kept labels, its summed labels
  KeptInside,   // for the reader: its batch, its summed labels, its kept labels
};

int64_t stride_in(const Tree& tree, int node, int label) {
  return node < 0 ? 0 : tree.nodes[node].stride_of(label);
}

// Where an axis goes. Lower ranks lie further out in memory, and within a rank the lower tie-breakers do.
using Placing = std::tuple<int, int64_t, int64_t>;

// The ranks of the three kinds of axis that a step's result has.
struct Ranks {
  int batch, left, right;
};

Placing place_for_writer(const Tree& tree, int index, int label, AxisOrder order) {
  const Node& node = tree.nodes[index];
  const int64_t in_left = stride_in(tree, node.left, label), in_right = stride_in(tree, node.right, label);
  const auto rank = [&](Ranks of) { return in_left && in_right ? of.batch : in_left ? of.left : of.right; };
  const auto [larger, smaller] =
      tree.larger_operand(index) == node.left ? std::pair(in_left, in_right) : std::pair(in_right, in_left);
  const int64_t as_in_operands = -std::abs(larger ? larger : smaller);
  switch (order) {
    case AxisOrder::Transposed: return {rank({.batch = 0, .left = 2, .right = 1}), as_in_operands, 0};
    case AxisOrder::BatchInside: return {rank({.batch = 2, .left = 0, .right = 1}), as_in_operands, 0};
    case AxisOrder::LikeOperand: return {larger != 0, as_in_operands, 0};
    case AxisOrder::ByLabel: return {rank({.batch = 0, .left = 1, .right = 2}), label, 0};
    default: return {rank({.batch = 0, .left = 1, .right = 2}), as_in_operands, 0};
  }
}

// Summed labels follow the reader's other operand, and kept ones its result.
Placing place_for_reader(const Tree& tree, int index, int reader, int label, AxisOrder order) {
  const Node& next = tree.nodes[reader];
  const int64_t in_result = next.stride_of(label),
                in_sibling = stride_in(tree, next.left == index ? next.right : next.left, label);
  const int batch = 0, kept = order == AxisOrder::SumsInside ? 1 : 2, summed = 3 - kept;
  if (in_result != 0) return {in_sibling ? batch : kept, -in_result, 0};
  return {summed, -in_sibling, std::get<1>(place_for_writer(tree, index, label, AxisOrder::Product))};
}

void lay_out(Tree& tree, int index, int reader, AxisOrder order) {
  ranges::sort(tree.nodes[index].axes, {}, [&](const Axis& axis) {
    return std::pair(order < AxisOrder::SumsInside ? place_for_writer(tree, index, axis.label, order)
                                                   : place_for_reader(tree, index, reader, axis.label, order),
                     axis.label);
  });
  tree.lay_out_densely(index);
}

// The reader's own layout is still open, unless it is fixed, so it gets the better of two.
double price_reader(Tree& tree, int reader, const Pricing& pricing) {
  if (tree.nodes[reader].fixed || reader == tree.root) return pricing.price(tree.step(reader));
  lay_out(tree, reader, -1, AxisOrder::LikeOperand);
  const double price = pricing.price(tree.step(reader));
  const std::vector<Axis> first = tree.nodes[reader].axes;
  lay_out(tree, reader, -1, AxisOrder::Product);
  return tree.nodes[reader].axes == first ? price : std::min(price, pricing.price(tree.step(reader)));
}

void compare_layouts(Tree& tree, int node, int reader, const Pricing& pricing) {
  const auto price = [&] {
    return pricing.price(tree.step(node)) + (reader < 0 ? 0 : price_reader(tree, reader, pricing));
  };
  std::vector<std::vector<Axis>> tried = {tree.nodes[node].axes};
  size_t best = 0;
  double least = price() - (reader < 0 ? tree.bytes(node) * pricing.copy_byte : 0);
  for (int order = 0; order <= int(reader < 0 ? AxisOrder::ByLabel : AxisOrder::KeptInside); ++order) {
    lay_out(tree, node, reader, AxisOrder(order));
    if (ranges::count(tried, tree.nodes[node].axes)) continue;
    tried.push_back(tree.nodes[node].axes);
    if (const double candidate = price(); candidate < least) {
      least = candidate;
      best = tried.size() - 1;
    }
  }
  tree.nodes[node].axes = tried[best];
}

// A copy is added to the tree only for a clear gain, since it also takes memory.
constexpr double kLeastGain = 1.15, kLeastUncachedGain = 1.5;

double price_copy(const Tree& tree, int copy, int kept, const Pricing& pricing) {
  return pricing.price(tree.step(copy)) + pricing.device.price_keeping(tree.bytes(kept));
}

// Tries a copy of one of the node's inputs, in the order of its partner and in that of the node.
void rearrange_input(Tree& tree, int node, int Node::* side, const Pricing& pricing) {
  constexpr int64_t kLeastReuse = 3, kHeavyReuse = 16, kLeastProducts = 4096;
  constexpr int64_t kLeastBytesReadOnce = 128 << 10;  // a smaller one is quick to read in any order
  const int input = tree.nodes[node].*side;
  const int partner = tree.nodes[node].left + tree.nodes[node].right - input;
  const Step step = tree.step(node);
  const bool is_reused = volume(step.dims) >= kLeastReuse * tree.elements(input);
  if (volume(step.dims) < kLeastProducts || !(is_reused || tree.bytes(input) >= kLeastBytesReadOnce)) return;

  // Prices are less exact beyond the cache, but the copy of what is read many times is a small part of the
  // work.
  const bool risks_little = pricing.device.price_keeping(tree.bytes(input)) == 0 ||
                            volume(step.dims) >= kHeavyReuse * tree.elements(input);
  double least = pricing.price(step) / (risks_little ? kLeastGain : kLeastUncachedGain);
  std::vector<Axis> best;
  const int copy = tree.add({{tree.nodes[input].type}, tree.nodes[input].axes, input});
  tree.nodes[node].*side = copy;
  for (int model : {partner, node}) {
    ranges::sort(tree.nodes[copy].axes, {}, [&](const Axis& axis) {
      const int64_t stride = tree.nodes[model].stride_of(axis.label);
      return std::tuple(stride != 0, -stride, -tree.nodes[input].stride_of(axis.label), axis.label);
    });
    tree.lay_out_densely(copy);
    if (ranges::is_permutation(tree.nodes[copy].axes, tree.nodes[input].axes)) continue;
    const double price = price_copy(tree, copy, copy, pricing) + pricing.price(tree.step(node));
    if (price < least) {
      least = price;
      best = tree.nodes[copy].axes;
    }
  }
  tree.nodes[copy].axes = best;
  if (!best.empty()) return;
  tree.nodes.pop_back();
  tree.nodes[node].*side = input;
}

}  // namespace

void choose_layouts(Tree& tree, const Pricing& pricing) {
  if (int(tree.nodes.size()) == tree.inputs + 1 && tree.nodes[tree.root].fixed) return;
  const std::vector<int> order = tree.order();
  std::vector<int> reader(tree.nodes.size(), -1);
  for (int node : order) {
    for (int child : {tree.nodes[node].left, tree.nodes[node].right}) {
      if (child >= 0) reader[child] = node;
    }
    if (node != tree.root) lay_out(tree, node, -1, AxisOrder::Product);
  }
  const auto is_large = [&](int node) {
    return node >= 0 && volume(tree.step(node).dims) >= pricing.least_products;
  };
  for (int node : order) {
    if (tree.nodes[node].fixed) continue;
    if (node != tree.root) lay_out(tree, node, -1, AxisOrder::Product);
    if (tree.nodes[node].axes.size() > 1 && (is_large(node) || is_large(reader[node])))
      compare_layouts(tree, node, reader[node], pricing);
  }
}

void rearrange_inputs(Tree& tree, const Pricing& pricing, int64_t most_bytes) {
  for (int node = tree.inputs, end = tree.nodes.size(); node < end; ++node) {
    if (tree.nodes[node].right < 0) continue;
    std::array sides = {&Node::left, &Node::right};
    // Once the smaller one suits the larger, that seldom needs a copy too.
    if (tree.bytes(tree.nodes[node].right) < tree.bytes(tree.nodes[node].left)) ranges::reverse(sides);
    for (int Node::* side : sides) {
      const int input = tree.nodes[node].*side;
      if (input < tree.inputs && tree.bytes(input) <= most_bytes && !tree.nodes[input].axes.empty())
        rearrange_input(tree, node, side, pricing);
    }
  }
}

void rearrange_result(Tree& tree, const Pricing& pricing, int64_t most_bytes) {
  constexpr int64_t kLeastElements = 4096;
  const int product = tree.root;
  const Node wanted = tree.nodes[product];
  if (!wanted.fixed || wanted.adds_more() || wanted.axes.size() < 2 ||
      tree.elements(product) < kLeastElements || tree.bytes(product) > most_bytes)
    return;
  const Step direct = tree.step(product);
  if (direct.dims.size() < 2 || (direct.unary && ranges::none_of(direct.dims, &Dim::is_summed))) return;

  double least = pricing.price(direct) / kLeastGain;
  std::vector<Axis> best;
  const int copy = tree.add({{wanted.type}, wanted.axes, product});
  tree.nodes[copy].fixed = true;
  for (AxisOrder order : {AxisOrder::LikeOperand, AxisOrder::Product, AxisOrder::Transposed}) {
    lay_out(tree, product, -1, order);
    if (ranges::is_permutation(tree.nodes[product].axes, wanted.axes)) continue;
    const double copying = price_copy(tree, copy, product, pricing);
    if (copying >= least) continue;
    if (const double price = copying + pricing.price(tree.step(product)); price < least) {
      least = price;
      best = tree.nodes[product].axes;
    }
  }
  if (best.empty()) {
    tree.nodes.pop_back();
    tree.nodes[product] = wanted;
    return;
  }
  tree.nodes[product].axes = best;
  tree.nodes[product].fixed = false;
  tree.root = copy;
}

}  // namespace fasteinsum
