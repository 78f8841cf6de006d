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
    if (dims[i].distance(kResult) < span_of(DimSpan(dims.begin(), i), kResult)) return false;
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

bool is_plainly_spelled(std::string_view equation) {
  return std::ranges::all_of(equation, [](char c) {
    return ((c | 32) >= 'a' && (c | 32) <= 'z') || c == ',' || c == '.' || c == '-' || c == '>' || c == ' ';
  });
}

std::string spell(const Expression& expression) {
  std::string text;
  const auto put = [&](int label) {
    if (label < 52) return text.push_back(label < 26 ? 'A' + label : 'a' + label - 26);
    const int code = 0x20000 + label;  // in planes without spaces or arrows
    text += {char(0xf0 | code >> 18), char(0x80 | (code >> 12 & 63)), char(0x80 | (code >> 6 & 63)),
             char(0x80 | (code & 63))};
  };
  for (const Labels& term : expression.terms) {
    std::ranges::for_each(term, put);
    text += &term == &expression.terms.back() ? "->" : ",";
  }
  for (int label = 0; label < expression.rank; ++label) put(label);
  return text;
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
