#include "plan/expression.h"

#include <algorithm>

namespace fasteinsum {

bool bind_sizes(const Expression& expression, std::span<const Operand> operands, Sizes& sizes) {
  sizes.assign(expression.label_count, 1);
  for (size_t i = 0; i < operands.size(); ++i) {
    const Labels& term = expression.terms[i];
    for (size_t axis = 0; axis < term.size(); ++axis) {
      const int64_t size = operands[i].sizes[axis];
      if (size != operands[i].sizes[std::ranges::find(term, term[axis]) - term.begin()]) return false;
      if (size == 1) continue;
      if (sizes[term[axis]] != 1 && sizes[term[axis]] != size) return false;
      sizes[term[axis]] = size;
    }
  }
  return true;
}

std::vector<Labels> labels_along(const Expression& expression, std::span<const Operand> operands,
                                 const Path& path) {
  std::vector<Labels> all(operands.size());
  std::vector<int> holders(expression.label_count);
  for (size_t i = 0; i < operands.size(); ++i) {
    for (size_t axis = 0; axis < operands[i].sizes.size(); ++axis) {
      const int label = expression.terms[i][axis];
      if (operands[i].sizes[axis] == 1 || std::ranges::count(all[i], label)) continue;
      all[i].push_back(label);
      ++holders[label];
    }
  }
  for (const auto& [left, right] : path) {
    Labels merged = all[left];
    for (int label : all[right]) {
      if (std::ranges::count(all[left], label))
        --holders[label];
      else
        merged.push_back(label);
    }
    std::erase_if(merged, [&](int label) { return label >= expression.rank && holders[label] == 1; });
    all.push_back(std::move(merged));
  }
  return all;
}

Expression renumbered(std::vector<Labels> terms, const Labels& output) {
  Labels seen = output;
  for (Labels& term : terms) {
    for (int& label : term) {
      const size_t number = std::ranges::find(seen, label) - seen.begin();
      if (number == seen.size()) seen.push_back(label);
      label = number;
    }
  }
  return {std::move(terms), int(output.size()), int(seen.size())};
}

}  // namespace fasteinsum
