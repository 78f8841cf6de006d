#include "core/expression.h"

#include <numeric>
#include <utility>

#include "core/dims.h"

namespace fasteinsum {

double Operand::bytes() const {
  return std::accumulate(sizes.begin(), sizes.end(), double(bytes_of(type)), std::multiplies());
}

Path left_to_right(int operands) {
  Path path;
  for (int next = 1; next < operands; ++next) path.push_back({next == 1 ? 0 : operands + next - 2, next});
  return path;
}

bool is_same_tree(PathSpan first, PathSpan second) {
  // A tensor's first operand and its count of operands tell it from all others.
  const auto tensors_of = [](PathSpan path) {
    std::vector<std::pair<int, int>> tensors;
    for (size_t operand = 0; operand <= path.size(); ++operand) tensors.push_back({operand, 1});
    std::vector<std::array<std::pair<int, int>, 2>> steps;
    for (const auto& [left, right] : path) {
      const auto a = std::min(tensors[left], tensors[right]), b = std::max(tensors[left], tensors[right]);
      steps.push_back({a, b});
      tensors.push_back({a.first, a.second + b.second});
    }
    ranges::sort(steps);
    return steps;
  };
  return first.size() == second.size() && (first.size() < 2 || tensors_of(first) == tensors_of(second));
}

Element common_type(std::span<const Operand> operands) {
  Element common = operands[0].type;
  for (const Operand& operand : operands) common = promoted(common, operand.type);
  return common;
}

Sizes contiguous_strides(std::span<const int64_t> sizes) {
  Sizes strides(sizes.size());
  int64_t stride = 1;
  for (int axis = sizes.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(sizes[axis], 1);
  }
  return strides;
}

bool has_distinct_elements(const Operand& tensor) {
  if (ranges::count(tensor.sizes, 0)) return true;
  Dims dims;
  for (size_t axis = 0; axis < tensor.sizes.size(); ++axis) {
    if (tensor.sizes[axis] > 1) dims.push_back({tensor.sizes[axis], {0, 0, tensor.strides[axis]}});
  }
  sort_by(dims, kResult);
  for (int i = 0; i < dims.size(); ++i) {
    if (dims[i].distance(kResult) < span_of(DimSpan(dims.begin(), i), kResult)) return false;
  }
  return true;
}

bool bind_sizes(const Expression& expression, std::span<const Operand> operands, Sizes& sizes,
                std::array<int, 2>* clash) {
  sizes.assign(expression.label_count, 1);
  for (int i = 0; i < std::ssize(operands); ++i) {
    const Labels& term = expression.terms[i];
    for (int axis = 0; axis < std::ssize(term); ++axis) {
      const int64_t size = operands[i].sizes[axis], known = sizes[term[axis]];
      const bool fits_diagonal = size == operands[i].sizes[ranges::find(term, term[axis]) - term.begin()];
      if (!fits_diagonal || (size != 1 && known != 1 && known != size)) {
        if (clash) *clash = {i, axis};
        return false;
      }
      if (size != 1) sizes[term[axis]] = size;
    }
  }
  return true;
}

std::vector<Labels> labels_along(const Expression& expression, std::span<const Operand> operands,
                                 PathSpan path) {
  std::vector<Labels> all(operands.size());
  Holders holders(expression);
  for (size_t i = 0; i < operands.size(); ++i) {
    for (size_t axis = 0; axis < operands[i].sizes.size(); ++axis) {
      const int label = expression.terms[i][axis];
      if (operands[i].sizes[axis] == 1 || ranges::count(all[i], label)) continue;
      all[i].push_back(label);
      holders.add(label);
    }
  }
  for (const auto& [left, right] : path) {
    Labels merged = holders.merge(all[left], all[right]);
    std::erase_if(merged, [&](int label) { return holders.is_finished(label); });
    all.push_back(std::move(merged));
  }
  return all;
}

std::vector<bool> find_sums(const Expression& expression, std::span<const Operand> operands, PathSpan path) {
  const std::vector<Labels> labels = labels_along(expression, operands, path);
  const auto has = [&](size_t tensor, int label) { return ranges::count(labels[tensor], label) > 0; };
  std::vector<int> holders(expression.label_count);
  for (size_t i = 0; i < operands.size(); ++i) {
    for (int label : labels[i]) ++holders[label];
  }
  std::vector<bool> sums;
  for (size_t i = 0; i < operands.size(); ++i)
    sums.push_back(ranges::any_of(
        labels[i], [&](int label) { return label >= expression.rank && holders[label] == 1; }));
  for (const std::array<int, 2>& pair : path) {
    const size_t result = sums.size();
    sums.push_back(ranges::any_of(labels[pair[0]],
                                  [&](int label) { return has(pair[1], label) && !has(result, label); }));
  }
  return sums;
}

bool is_plainly_spelled(std::string_view equation) {
  return ranges::all_of(equation, [](char c) {
    return ((c | 32) >= 'a' && (c | 32) <= 'z') || c == ',' || c == '.' || c == '-' || c == '>' || c == ' ';
  });
}

std::string spell(const Expression& expression) {
  std::string text;
  const auto put = [&](int label) {
    const char32_t code = symbol_of(label);
    if (label < kLetters) return text.push_back(code);
    const int trailing = code < 0x10000 ? 2 : 3;  // bytes of UTF-8 after the first
    text.push_back((trailing == 2 ? 0xe0 : 0xf0) | code >> 6 * trailing);
    for (int byte = trailing - 1; byte >= 0; --byte) text.push_back(0x80 | (code >> 6 * byte & 63));
  };
  for (const Labels& term : expression.terms) {
    ranges::for_each(term, put);
    text += &term == &expression.terms.back() ? "->" : ",";
  }
  for (int label = 0; label < expression.rank; ++label) put(label);
  return text;
}

std::optional<Expression> tensordot_expression(int left_rank, int right_rank,
                                               std::span<const int64_t> left_axes,
                                               std::span<const int64_t> right_axes) {
  constexpr int kUnset = -1;
  const int sums = left_axes.size(), rank = left_rank + right_rank - 2 * sums;
  if (right_axes.size() != left_axes.size() || sums > std::min(left_rank, right_rank)) return std::nullopt;
  Expression expression = {{Labels(left_rank, kUnset), Labels(right_rank, kUnset)}, rank, rank + sums};
  int next_kept = 0;
  for (int side : {0, 1}) {
    Labels& term = expression.terms[side];
    int next_summed = rank;
    for (int64_t axis : side == 0 ? left_axes : right_axes) {
      if (axis < 0) axis += term.size();
      if (axis < 0 || axis >= int64_t(term.size()) || term[axis] != kUnset) return std::nullopt;
      term[axis] = next_summed++;
    }
    for (int& label : term) {
      if (label == kUnset) label = next_kept++;
    }
  }
  return expression;
}

Expression renumbered(std::vector<Labels> terms, const Labels& output) {
  Labels seen = output;
  for (Labels& term : terms) {
    for (int& label : term) {
      const size_t number = ranges::find(seen, label) - seen.begin();
      if (number == seen.size()) seen.push_back(label);
      label = number;
    }
  }
  return {std::move(terms), int(output.size()), int(seen.size())};
}

Expression gradient_expression(const Expression& expression, int operand, const Labels& varying) {
  std::vector<Labels> terms = {Labels(expression.rank)};
  std::iota(terms[0].begin(), terms[0].end(), 0);
  for (int other = 0; other < std::ssize(expression.terms); ++other) {
    if (other != operand) terms.push_back(expression.terms[other]);
  }
  return renumbered(std::move(terms), varying);
}

Path gradient_path(PathSpan path, int operand) {
  const int count = path.size() + 1;
  Path reversed;
  const auto add_step = [&](int left, int right) {
    reversed.push_back({left, right});
    return count + int(reversed.size()) - 1;
  };
  // Steps that do not depend on the operand stay as they are. The others each leave a partner behind.
  std::vector<int> numbers, partners;
  for (int i = 0; i < count; ++i) numbers.push_back(i < operand ? i + 1 : i);
  int dependent = operand;
  for (const auto& [left, right] : path) {
    const bool depends = left == dependent || right == dependent;
    if (depends) {
      partners.push_back(numbers[left + right - dependent]);
      dependent = numbers.size();
    }
    numbers.push_back(depends ? -1 : add_step(numbers[left], numbers[right]));
  }
  int cotangent = 0;
  for (auto partner = partners.rbegin(); partner != partners.rend(); ++partner)
    cotangent = add_step(cotangent, *partner);
  return reversed;
}

}  // namespace fasteinsum
