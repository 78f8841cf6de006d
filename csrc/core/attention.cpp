#include "core/attention.h"

#include <cmath>

#include "core/dims.h"

namespace fasteinsum {

Role role_of(const Expression& expression, int label) {
  const auto is_in = [&](size_t term) {
    return term < expression.terms.size() && ranges::count(expression.terms[term], label) > 0;
  };
  const bool query = is_in(Attention::kQuery), key = is_in(Attention::kKey), value = is_in(Attention::kValue),
             bias = is_in(Attention::kBias);
  if (label < expression.rank)
    return !key && !value ? Role::Query : query || key || bias ? Role::Batch : Role::Feature;
  if (query && key && !value && !bias) return Role::Dot;
  return key && value && !query ? Role::Key : Role::None;
}

Attention::Attention(const Expression& expression, const Sizes& label_sizes, Element of_operands,
                     const AttentionOptions& given)
    : type(of_operands), options(given) {
  if (is_integer(type) || is_complex(type)) throw Mistake("attention takes real floats");
  double depth = 1, products = 1;
  axes_.reserve(expression.label_count + 1);
  for (int label = 0; label < expression.label_count; ++label) {
    axes_.push_back({label_sizes[label], role_of(expression, label)});
    if (axes_.back().role == Role::Dot) depth *= label_sizes[label];
    products *= std::max<int64_t>(label_sizes[label], 1);
  }
  const auto count = [&](Role role) { return ranges::count(axes_, role, &Axis::role); };
  if (count(Role::None) > 0 || ranges::any_of(expression.terms, has_repeats))
    throw Mistake("the equation is no attention");
  if (products > 0x1p62) throw Mistake("this attention would take years");
  if (options.causal >= 0 && (options.causal >= expression.rank ||
                              axes_[options.causal].role != Role::Query || count(Role::Key) != 1))
    throw Mistake("a causal attention needs one label for the queries' positions, and one for the keys'");
  options.scale = options.scale.value_or(1 / std::sqrt(std::max(depth, 1.0)));
}

void Attention::share_heads(int label, int64_t heads_in_group) {
  shared_label_ = label;
  axes_[label].size /= heads_in_group;
  axes_.push_back({heads_in_group, Role::Query});
}

void Attention::place(Tensor tensor, std::span<const int> term, const Operand& operand) {
  types[tensor] = operand.type;
  for (size_t axis = 0; axis < term.size(); ++axis) {
    if (operand.sizes[axis] == 1) continue;
    int64_t stride = operand.strides[axis];
    if (term[axis] == shared_label_ && operand.sizes[axis] > axes_[shared_label_].size) {
      axes_.back().stride[tensor] = stride;
      stride *= axes_.back().size;
    }
    axes_[term[axis]].stride[tensor] = stride;
  }
}

Attention::Axes Attention::axes_of(Role role) const {
  const bool has_positions = role == Role::Query && options.causal >= 0;
  Axes found;
  for (const Axis& axis : axes_) {
    const bool shares_keys = axis.role == Role::Batch && !axis.stride[kKey] && !axis.stride[kValue] &&
                             !axis.stride[kKeyGradient] && !axis.stride[kValueGradient];
    if ((shares_keys ? Role::Query : axis.role) == role && axis.size != 1 &&
        !(has_positions && &axis == &axes_[options.causal]))
      found.push_back(axis);
  }
  const Tensor leader = role == Role::Key || role == Role::Dot ? kKey
                        : role == Role::Feature                ? kValue
                                                               : kOutput;
  // The matrices that share a bias follow each other.
  const auto rank = [&](const Axis& axis) {
    const bool is_in_bias = role == Role::Batch && (axis.stride[kBias] || axis.stride[kBiasGradient]);
    return std::tuple(is_in_bias, axis.stride[kBiasGradient] != 0 && is_in_bias,
                      std::abs(axis.stride[leader]));
  };
  std::sort(found.begin(), found.end(), [&](const Axis& a, const Axis& b) { return rank(a) < rank(b); });
  for (size_t outer = found.size(); outer-- > 1;) {
    Axis& inner = found[outer - 1];
    const auto continues = [&](int64_t near, int64_t far) { return near * inner.size == far; };
    if (!std::equal(inner.stride.begin(), inner.stride.end(), found[outer].stride.begin(), continues))
      continue;
    inner.size *= found[outer].size;
    found.erase(found.begin() + outer);
  }
  if (has_positions) found.insert(found.begin(), axes_[options.causal]);
  if (found.empty()) found.push_back({1, role});
  return found;
}

int64_t volume(const Attention::Axes& axes) {
  int64_t count = 1;
  for (const Attention::Axis& axis : axes) count *= axis.size;
  return count;
}

void list_offsets(const Attention::Axes& axes, Attention::Tensor tensor, int64_t first, int64_t count,
                  int64_t* offsets) {
  const int64_t length = axes[0].size, stride = axes[0].stride[tensor];
  while (count > 0) {
    int64_t offset = 0, rest = first;
    for (size_t d = 0; d + 1 < axes.size(); rest /= axes[d++].size)
      offset += rest % axes[d].size * axes[d].stride[tensor];
    offset += rest * axes.back().stride[tensor];
    const int64_t run = axes.size() == 1 ? count : std::min(count, length - first % length);
    for (int64_t i = 0; i < run; ++i) *offsets++ = offset + i * stride;
    first += run;
    count -= run;
  }
}

}  // namespace fasteinsum
