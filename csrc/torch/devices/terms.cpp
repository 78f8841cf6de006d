#include "torch/devices/terms.h"

namespace fasteinsum::aten {

at::Scalar empty_sum(at::ScalarType type, Semiring semiring) {
  const bool is_greatest = semiring == Semiring::MinPlus;
  if (c10::isFloatingType(type)) return is_greatest ? HUGE_VAL : -HUGE_VAL;
  if (type == at::kByte) return is_greatest ? 255 : 0;
  const int64_t most = INT64_MAX >> (64 - 8 * c10::elementSize(type));
  return is_greatest ? most : -most - 1;
}

at::Tensor widened(const at::Tensor& operand, at::ScalarType type, Semiring semiring) {
  const at::ScalarType narrow = operand.scalar_type();
  const at::Tensor converted = operand.resolve_neg().to(type);
  const bool has_infinity = c10::isIntegralType(narrow, false) && semiring != Semiring::Log &&
                            (narrow != at::kByte || semiring == Semiring::MinPlus);
  if (narrow == type || !has_infinity) return converted;
  return converted.masked_fill(operand.eq(empty_sum(narrow, semiring)), empty_sum(type, semiring));
}

at::Tensor semiring_product(const at::Tensor& a, const at::Tensor& b, Semiring semiring) {
  const at::Tensor sum = a.add(b);
  if (a.is_floating_point()) return sum;
  sum.masked_fill_(sum.lt(a).logical_and_(b.gt(0)), empty_sum(a.scalar_type(), Semiring::MinPlus));
  if (!a.is_signed()) return sum;
  sum.masked_fill_(a.lt(0).logical_and(b.lt(0)).logical_and_(sum.ge(0)),
                   empty_sum(a.scalar_type(), Semiring::MaxPlus));
  const at::Scalar zero = empty_sum(a.scalar_type(), semiring);
  return sum.masked_fill_(a.eq(zero).logical_or(b.eq(zero)), zero);
}

at::Tensor semiring_sum(const at::Tensor& terms, at::IntArrayRef axes, Semiring semiring) {
  if (axes.empty()) return terms;
  if (semiring == Semiring::Log) return terms.logsumexp(axes, true);
  return semiring == Semiring::MaxPlus ? terms.amax(axes, true) : terms.amin(axes, true);
}

void compute_in_blocks(at::TensorList factors, const at::Tensor& result, int64_t terms,
                       c10::function_ref<at::Tensor(at::TensorList)> compute) {
  if (result.numel() == 0) return;
  if (result.numel() == 1 || result.numel() <= kTermsInABlock / std::max<int64_t>(terms, 1))
    return void(result.copy_(compute(factors)));
  const at::IntArrayRef sizes = result.sizes();
  const int64_t axis = ranges::find_if(sizes, [](int64_t size) { return size > 1; }) - sizes.begin();
  const int64_t size = result.size(axis);
  for (const auto& [start, end] : {std::pair(int64_t(0), size / 2), std::pair(size / 2, size)}) {
    c10::SmallVector<at::Tensor, 5> halves;
    for (const at::Tensor& factor : factors)
      halves.push_back(factor.size(axis) == 1 ? factor : factor.slice(axis, start, end));
    compute_in_blocks(halves, result.slice(axis, start, end), terms, compute);
  }
}

}  // namespace fasteinsum::aten
