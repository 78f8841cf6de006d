// Follows einsum and sumproduct_pair in ATen's Linear.cpp, and TensorIterator for products without a sum.
#include "torch/strides.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorUtils.h>
#include <c10/core/Contiguity.h>

#include <algorithm>
#include <numeric>

namespace fasteinsum {
namespace {

using at::DimVector;

DimVector dense_strides(const DimVector& sizes, const DimVector& outermost_first, int64_t least_size) {
  DimVector strides(sizes.size());
  int64_t stride = 1;
  for (auto label = outermost_first.rbegin(); label != outermost_first.rend(); ++label) {
    strides[*label] = stride;
    stride *= std::max(sizes[*label], least_size);
  }
  return strides;
}

DimVector in_order(size_t count) {
  DimVector labels(count);
  std::iota(labels.begin(), labels.end(), 0);
  return labels;
}

// An operand with one axis for every label, as torch aligns it.
struct Aligned {
  DimVector sizes, strides;

  Aligned(const Labels& term, const Operand& operand, int label_count)
      : sizes(label_count, 1), strides(label_count, 1) {
    for (int label : term) strides[label] = 0;
    for (size_t axis = 0; axis < term.size(); ++axis) {
      sizes[term[axis]] = operand.sizes[axis];
      strides[term[axis]] += operand.strides[axis];
    }
  }

  void sum_from(int rank) {
    if (std::all_of(sizes.begin() + rank, sizes.end(), [](int64_t size) { return size == 1; })) return;
    std::fill(sizes.begin() + rank, sizes.end(), 1);
    strides = dense_strides(sizes, in_order(sizes.size()), 1);
  }
  // mul first copies an operand that it has to convert, or that is lazily conjugated or negated.
  void resolve(const Operand& operand, Element common) {
    if (!(operand.conjugated || operand.negated || operand.type != common) || is_dense()) return;
    const std::vector<int64_t> dense = at::infer_dense_strides(sizes, strides);
    strides.assign(dense.begin(), dense.end());
  }
  bool is_contiguous() const { return at::geometry_is_contiguous(sizes, strides); }
  bool is_channels_last() const {
    return sizes.size() == 4 && c10::_compute_channels_last_contiguous_2d<int64_t>(sizes, strides);
  }
  bool is_dense() const {
    return is_contiguous() || c10::_compute_non_overlapping_and_dense<int64_t>(sizes, strides);
  }
};

DimVector elementwise_strides(const Aligned& a, const Aligned& b, const DimVector& shape) {
  DimVector order = in_order(shape.size());
  if (a.sizes == b.sizes) {
    if (a.is_contiguous() && b.is_contiguous()) return dense_strides(shape, order, 1);
    if (a.is_channels_last() && b.is_channels_last()) return dense_strides(shape, {0, 2, 3, 1}, 0);
    if (a.strides == b.strides && a.is_dense()) return a.strides;
  }
  // 1 if `inner` belongs outside `outer`, -1 if inside, 0 if neither operand says.
  const auto compare = [&](int64_t inner, int64_t outer) {
    for (const Aligned* operand : {&a, &b}) {
      const auto stride = [&](int64_t label) {
        return operand->sizes[label] == shape[label] ? operand->strides[label] : 0;
      };
      if (stride(inner) == 0 || stride(outer) == 0) continue;
      if (stride(inner) != stride(outer)) return stride(inner) < stride(outer) ? -1 : 1;
      if (shape[inner] > shape[outer]) return 1;
    }
    return 0;
  };
  ranges::reverse(order);
  for (size_t i = 1; i < order.size(); ++i) {
    for (int moving = i, other = i - 1; other >= 0; --other) {
      const int verdict = compare(order[other], order[moving]);
      if (verdict < 0) break;
      if (verdict > 0) {
        std::swap(order[other], order[moving]);
        moving = other;
      }
    }
  }
  ranges::reverse(order);
  return dense_strides(shape, order, ranges::is_sorted(order));
}

// bmm writes batch, left, right; the summed labels stay in between with size 1.
template <class Has>
DimVector product_strides(const Has& in_left, const Has& in_right, const DimVector& shape, int rank) {
  DimVector order, rows, columns, shared_sums;
  for (size_t label = 0; label < shape.size(); ++label) {
    const bool left = in_left(label), right = in_right(label);
    if (int(label) < rank)
      (left && right ? order : left ? rows : columns).push_back(label);
    else
      (left && right ? shared_sums : columns).push_back(label);
  }
  if (shared_sums.empty()) return {};
  if (!rows.empty() && !columns.empty() && columns.back() < rows.front()) std::swap(rows, columns);
  for (const DimVector* group : {&rows, &shared_sums, &columns}) order.append(group->begin(), group->end());
  return dense_strides(shape, order, 1);
}

}  // namespace

Sizes torch_strides(const Expression& expression, std::span<const Operand> operands, const Sizes& sizes,
                    const Path& path) {
  const int rank = expression.rank;
  DimVector shape(sizes.begin(), sizes.begin() + rank), strides;
  const DimVector result_shape = shape;
  shape.resize(expression.label_count, 1);
  if (operands.size() == 2) {
    Aligned a(expression.terms[0], operands[0], expression.label_count),
        b(expression.terms[1], operands[1], expression.label_count);
    const auto has = [](const Aligned& operand) {
      return [&operand](int label) { return operand.sizes[label] != 1; };
    };
    strides = product_strides(has(a), has(b), shape, rank);
    if (strides.empty()) {
      a.sum_from(rank);
      b.sum_from(rank);
      a.resolve(operands[0], common_type(operands));
      b.resolve(operands[1], common_type(operands));
      strides = elementwise_strides(a, b, shape);
    }
  } else if (operands.size() > 2 && ranges::count(sizes, 0) == 0) {
    const std::vector<Labels> labels = labels_along(expression, operands, path);
    const auto has = [](const Labels& held) {
      return [&held](int label) { return ranges::count(held, label) > 0; };
    };
    strides = product_strides(has(labels[path.back()[0]]), has(labels[path.back()[1]]), shape, rank);
  }
  if (strides.empty()) return contiguous_strides({sizes.data(), size_t(rank)});
  // Viewing the summed labels away gives new strides to the axes of size 1.
  if (rank < expression.label_count &&
      *std::min_element(shape.begin(), shape.begin() + std::max(rank, 1)) <= 1) {
    strides = *at::detail::computeStride(shape, strides, result_shape);
  }
  return Sizes(strides.begin(), strides.begin() + rank);
}

Sizes mapped_strides(const Expression& expression, std::span<const Operand> operands, const Sizes& sizes,
                     const Path& path, int mapped) {
  mapped = std::min(mapped, expression.rank);
  const Sizes outer = contiguous_strides({sizes.data(), size_t(expression.rank)});
  if (torch_strides(expression, operands, sizes, path) == outer)
    return outer;  // as mul may, on the whole batch
  Sizes one_sample = sizes;
  std::fill_n(one_sample.begin(), mapped, 1);
  std::vector<Sizes> shapes(operands.size());
  std::vector<Operand> samples(operands.begin(), operands.end());
  for (size_t i = 0; i < operands.size(); ++i) {
    for (size_t axis = 0; int label : expression.terms[i]) {
      shapes[i].push_back(label < mapped ? 1 : operands[i].sizes[axis]);
      ++axis;
    }
    samples[i].sizes = shapes[i];
  }
  Sizes strides = torch_strides(expression, samples, one_sample, path);
  std::copy_n(outer.begin(), mapped, strides.begin());
  return strides;
}

}  // namespace fasteinsum
