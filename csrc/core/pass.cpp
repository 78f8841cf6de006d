#include "core/pass.h"

#include <utility>

namespace fasteinsum {
namespace {

constexpr int64_t kMostLabels = 1 << 12;

bool is_in_operands(const SparseExpression& expression, int label) {
  const auto holds = [&](const Labels& term) { return ranges::count(term, label) > 0; };
  return ranges::any_of(expression.terms, holds) || expression.is_in_patterns(label);
}

// The kernels trust all this.
bool is_well_formed(const SparseExpression& expression) {
  const auto& [terms, output, patterns, is_one_step, is_gradient] = expression;
  Labels entries, indexed;
  for (const Pattern& pattern : patterns) {
    if (pattern.arrays() <= pattern.is_compressed || has_repeats(pattern.labels) ||
        (pattern.leading > 0 && pattern.is_compressed))
      return false;
    entries.push_back(pattern.entry);
    indexed.insert(indexed.end(), pattern.labels.begin(), pattern.labels.end());
  }
  const bool fits_step = patterns.size() == 1 || (patterns.empty() && terms.size() <= 2);
  return !terms.empty() && (is_one_step ? fits_step : !patterns.empty()) && !has_repeats(output) &&
         !has_repeats(entries) &&
         ranges::none_of(entries, [&](int label) { return ranges::count(indexed, label) > 0; }) &&
         ranges::all_of(output, [&](int label) { return is_in_operands(expression, label); });
}

}  // namespace

int64_t Pattern::count_entries(const int64_t* sizes_by_label) const {
  int64_t count = sizes_by_label[entry];
  for (int axis = 0; axis < leading; ++axis) count *= sizes_by_label[labels[axis]];
  return count;
}

size_t SparseExpression::operand_count() const {
  size_t count = terms.size();
  for (const Pattern& pattern : patterns) count += pattern.arrays();
  return count;
}

int SparseExpression::label_count() const {
  int count = 0;
  const auto cover = [&](int label) { count = std::max(count, label + 1); };
  for (const Labels& term : terms) ranges::for_each(term, cover);
  for (const Pattern& pattern : patterns) {
    cover(pattern.entry);
    ranges::for_each(pattern.labels, cover);
  }
  return count;
}

bool SparseExpression::is_in_patterns(int label) const {
  return ranges::any_of(patterns, [&](const Pattern& pattern) { return pattern.has(label); });
}

std::vector<int64_t> SparseExpression::packed() const {
  std::vector<int64_t> words = {is_one_step, is_gradient, std::ssize(terms), std::ssize(patterns)};
  const auto add = [&](const Labels& labels) {
    words.push_back(labels.size());
    words.insert(words.end(), labels.begin(), labels.end());
  };
  ranges::for_each(terms, add);
  add(output);
  for (const Pattern& pattern : patterns) {
    words.insert(words.end(), {pattern.entry, pattern.is_compressed, pattern.leading});
    add(pattern.labels);
    words.insert(words.end(), pattern.sizes.begin(), pattern.sizes.end());
  }
  return words;
}

SparseExpression SparseExpression::unpacked(std::span<const int64_t> words) {
  constexpr const char* kMalformed = "this describes no sparse einsum";
  size_t read = 0;
  const auto next = [&](int64_t most = kMostLabels) {
    if (read == words.size() || words[read] < 0 || words[read] > most) throw Mistake(kMalformed);
    return words[read++];
  };
  const auto next_labels = [&] {
    Labels labels(next());
    for (int& label : labels) label = next();
    return labels;
  };
  SparseExpression expression;
  expression.is_one_step = next();
  expression.is_gradient = next();
  expression.terms.resize(next());
  expression.patterns.resize(next());
  for (Labels& term : expression.terms) term = next_labels();
  expression.output = next_labels();
  for (Pattern& pattern : expression.patterns) {
    pattern.entry = next();
    pattern.is_compressed = next();
    pattern.leading = next();
    pattern.labels = next_labels();
    while (pattern.sizes.size() < pattern.labels.size()) pattern.sizes.push_back(next(INT64_MAX));
  }
  if (read != words.size() || !is_well_formed(expression)) throw Mistake(kMalformed);
  return expression;
}

SparseExpression gradient_expression(const SparseExpression& expression, int factor) {
  SparseExpression gradient = expression;
  gradient.is_gradient = true;
  std::swap(gradient.terms[factor], gradient.output);
  std::erase_if(gradient.output, [&](int label) { return !is_in_operands(gradient, label); });
  return gradient;
}

int64_t Layout::stride_of(int label) const {
  int64_t stride = 0;
  for (size_t axis = 0; axis < term.size(); ++axis) stride += term[axis] == label ? strides[axis] : 0;
  return stride;
}

Sizes Pass::dense_strides(const Labels& term, int inner) const {
  Sizes strides(term.size());
  int64_t stride = 1;
  const auto place = [&](const auto& is_next) {
    for (int axis = term.size() - 1; axis >= 0; --axis) {
      if (is_next(term[axis]))
        strides[axis] = std::exchange(stride, stride * std::max<int64_t>(sizes[term[axis]], 1));
    }
  };
  place([&](int label) { return label == inner; });
  place([&](int label) { return label != inner && label != pattern.entry; });
  place([&](int label) { return label == pattern.entry; });
  return strides;
}

}  // namespace fasteinsum
