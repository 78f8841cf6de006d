// Follows einsum and sumproduct_pair in ATen's Linear.cpp, and TensorIterator for products without a sum.
#include "torch/compat/strides.h"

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

// An operand or an intermediate with one axis for every label, as torch aligns it.
struct Aligned : Properties {
  DimVector sizes, strides;

  Aligned(Element its_type, DimVector its_sizes, DimVector its_strides)
      : Properties{its_type}, sizes(std::move(its_sizes)), strides(std::move(its_strides)) {}
  Aligned(const Labels& term, const Operand& operand, int label_count)
      : Properties(operand), sizes(label_count, 1), strides(label_count, 1) {
    for (int label : term) strides[label] = 0;
    for (size_t axis = 0; axis < term.size(); ++axis) {
      sizes[term[axis]] = operand.sizes[axis];
      strides[term[axis]] += operand.strides[axis];
    }
  }

  bool has(int label) const { return sizes[label] != 1; }
  void sum_over(int label) {
    sizes[label] = 1;
    *this = {is_integer(type) ? Element::I64 : type, sizes, dense_strides(sizes, in_order(sizes.size()), 1)};
  }
  // mul first copies an operand that it has to convert, or that is lazily conjugated or negated.
  void resolve(Element common) {
    if (!(conjugated || negated || type != common) || is_dense()) return;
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

// bmm writes batch, left, right; the summed labels stay in between with size 1. vmap's labels come first.
DimVector product_strides(const Aligned& a, const Aligned& b, const DimVector& shape, const DimVector& summed,
                          int mapped) {
  DimVector order, rows, columns;
  for (int label = 0; label < std::ssize(shape); ++label) {
    if (ranges::count(summed, label)) continue;
    (label < mapped || (a.has(label) && b.has(label)) ? order
     : a.has(label)                                   ? rows
                                                      : columns)
        .push_back(label);
  }
  if (!rows.empty() && !columns.empty() && columns.back() < rows.front()) std::swap(rows, columns);
  for (const DimVector& group : {rows, summed, columns}) order.append(group.begin(), group.end());
  return dense_strides(shape, order, 1);
}

// `holders` counts, for each summed label, the tensors that still have it.
Aligned contracted(Aligned a, Aligned b, DimVector& holders, int rank, int mapped) {
  DimVector summed;
  for (int label = rank; label < std::ssize(holders); ++label) {
    if (a.has(label) && b.has(label)) {
      if (--holders[label] == 1) summed.push_back(label);
    } else if (holders[label] == 1 && (a.has(label) || b.has(label))) {
      (a.has(label) ? a : b).sum_over(label);
    }
  }
  DimVector shape = a.sizes;
  for (int label = 0; label < std::ssize(shape); ++label) {
    if (b.has(label)) shape[label] = ranges::count(summed, label) ? 1 : b.sizes[label];
  }
  const Element common = promoted(a.type, b.type);
  if (!summed.empty()) return {common, shape, product_strides(a, b, shape, summed, mapped)};
  a.resolve(common);
  b.resolve(common);
  return {common, shape, elementwise_strides(a, b, shape)};
}

}  // namespace

Sizes torch_strides(const Expression& expression, std::span<const Operand> operands, const Sizes& sizes,
                    PathSpan path, int mapped) {
  const int rank = expression.rank;
  if (path.empty()) return contiguous_strides({sizes.data(), size_t(rank)});
  c10::SmallVector<Aligned, 3> tensors;
  DimVector holders(expression.label_count);
  for (size_t i = 0; i < operands.size(); ++i) {
    const Aligned& operand = tensors.emplace_back(expression.terms[i], operands[i], expression.label_count);
    for (int label = rank; label < expression.label_count; ++label) holders[label] += operand.has(label);
  }
  for (const auto& [left, right] : path)
    tensors.push_back(contracted(std::move(tensors[left]), std::move(tensors[right]), holders, rank, mapped));
  const DimVector& shape = tensors.back().sizes;
  DimVector strides = tensors.back().strides;
  // Viewing the summed labels away gives new strides to the axes of size 1.
  if (rank < expression.label_count &&
      *std::min_element(shape.begin(), shape.begin() + std::max(rank, 1)) <= 1)
    strides = *at::detail::computeStride(shape, strides, DimVector(shape.begin(), shape.begin() + rank));
  return Sizes(strides.begin(), strides.begin() + rank);
}

}  // namespace fasteinsum
