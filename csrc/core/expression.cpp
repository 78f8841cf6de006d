#include "core/expression.h"

#include "core/dims.h"

namespace fasteinsum {

bool has_distinct_elements(const Operand& tensor) {
  if (std::ranges::count(tensor.sizes, 0)) return true;
  Dims dims;
  for (size_t axis = 0; axis < tensor.sizes.size(); ++axis) {
    if (tensor.sizes[axis] > 1) dims.push_back({tensor.sizes[axis], {0, 0, tensor.strides[axis]}});
  }
  sort_by(dims, kResult);
  for (int i = 0; i < dims.size(); ++i) {
    if (dims[i].stride[kResult] < span_of(DimSpan(dims.begin(), i), kResult)) return false;
  }
  return true;
}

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
  Holders holders(expression);
  for (size_t i = 0; i < operands.size(); ++i) {
    for (size_t axis = 0; axis < operands[i].sizes.size(); ++axis) {
      const int label = expression.terms[i][axis];
      if (operands[i].sizes[axis] == 1 || std::ranges::count(all[i], label)) continue;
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
