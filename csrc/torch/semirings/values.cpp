#include "torch/semirings/values.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "cpu/best_terms.h"
#include "cpu/weigh_terms.h"
#include "engine/host.h"
#include "torch/devices.h"
#include "torch/host.h"
#include "torch/run.h"

namespace fasteinsum::semirings {
namespace {

constexpr int64_t kTermsInABlock = 1 << 22;

// These come from anyone who calls the operator, and our kernels trust them.
void check_matrices(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.dim() == 3 && b.dim() == 3 && a.size(0) == b.size(0) && a.size(2) == b.size(1) &&
                  a.dtype() == b.dtype() && a.device() == b.device(),
              "expected two batches of matrices that can be multiplied, but got ", a.sizes(), " and ",
              b.sizes());
  check_storage(a);
  check_storage(b);
}

void check_floats(const at::Tensor& a) {
  TORCH_CHECK(a.scalar_type() == at::kFloat || a.scalar_type() == at::kDouble, "expected float32 or float64");
}

bool suit_kernels(at::TensorList tensors) {
  return tensors[0].is_cpu() && runs_natively(Hardware::Cpu) &&
         ranges::all_of(tensors, [](const at::Tensor& tensor) { return tensor.numel() > 0; });
}

at::Tensor new_result(const at::Tensor& a, const at::Tensor& b, at::ScalarType type) {
  const int64_t shape[] = {a.size(0), a.size(1), b.size(2)};
  return a.is_cpu() ? allocate(shape, contiguous_strides(shape), *element_of(type), a.device())
                    : a.new_empty(shape, a.options().dtype(type));
}

at::Tensor multiply_on_kernels(const at::Tensor& a, const at::Tensor& b, Semiring semiring) {
  static const Expression kMatrices = {{{0, 1, 3}, {0, 3, 2}}, 3, 4};
  Request request = request_on(a.device());
  request.result_order = ResultOrder::Rows;
  request.semiring = semiring;
  return run(*plan_part(tensor_binding(), kMatrices, TensorOperands({a, b}), request), {a, b});
}

// A part of the result. Its views of the operands broadcast to batch x rows x terms x columns.
struct Block {
  std::array<int64_t, 3> start, extent;

  at::Tensor cut(const at::Tensor& tensor, int result_axis) const {
    return tensor.slice(result_axis, start[result_axis], start[result_axis] + extent[result_axis]);
  }
  at::Tensor of_left(const at::Tensor& a) const { return cut(cut(a, 0), 1).unsqueeze(3); }
  at::Tensor of_right(const at::Tensor& b) const { return cut(cut(b, 0), 2).unsqueeze(1); }
  at::Tensor of_result(const at::Tensor& c) const { return cut(cut(cut(c, 0), 1), 2); }
};

template <class Compute>
at::Tensor by_blocks(const at::Tensor& a, const at::Tensor& b, at::ScalarType type, const Compute& compute) {
  const at::Tensor result = new_result(a, b, type);
  Block block = {};
  int64_t room = kTermsInABlock / std::max<int64_t>(a.size(2), 1);
  for (int axis : {2, 1, 0}) {
    block.extent[axis] = std::max<int64_t>(std::min(room, result.size(axis)), 1);
    room /= block.extent[axis];
  }
  auto& [matrix, row, column] = block.start;
  for (matrix = 0; matrix < result.size(0); matrix += block.extent[0]) {
    for (row = 0; row < result.size(1); row += block.extent[1]) {
      for (column = 0; column < result.size(2); column += block.extent[2])
        block.of_result(result).copy_(compute(block));
    }
  }
  return result;
}

// As cpu/saturating.cpp adds.
at::Tensor add_integers(const at::Tensor& a, const at::Tensor& b, Semiring semiring) {
  const at::Scalar least = empty_sum(a.scalar_type(), Semiring::MaxPlus);
  const at::Scalar most = empty_sum(a.scalar_type(), Semiring::MinPlus);
  const at::Tensor sum = a.add(b);
  sum.masked_fill_(sum.lt(a).logical_and_(b.gt(0)), most);
  if (!a.is_signed()) return sum;
  sum.masked_fill_(a.lt(0).logical_and(b.lt(0)).logical_and_(sum.ge(0)), least);
  const at::Scalar zero = empty_sum(a.scalar_type(), semiring);
  return sum.masked_fill_(a.eq(zero).logical_or(b.eq(zero)), zero);
}

cpu::Matrices matrices_of(const at::Tensor& tensor) {
  check_storage(tensor);
  return {tensor.const_data_ptr(), {tensor.stride(0), tensor.stride(1), tensor.stride(2)}};
}

at::Tensor weigh_on_kernel(const Weighing& sum) {
  // The kernel's vectors run along the columns.
  constexpr int64_t kVector = 16;
  if (sum.b.size(2) < std::min(kVector, sum.a.size(1))) {
    const int64_t last = sum.last == 2 ? 2 : 1 - sum.last;
    return weigh_on_kernel({sum.b.mT(), sum.a.mT(), sum.c.mT(), sum.v.mT(), sum.u.mT(), last})
        .mT()
        .contiguous();
  }
  const auto in_rows = [](const at::Tensor& right) {
    return right.stride(2) > 1 ? right.contiguous() : right;
  };
  const at::Tensor b = in_rows(sum.b), v = in_rows(sum.v), result = new_result(sum.a, b, b.scalar_type());
  cpu::weigh_terms({*element_of(b.scalar_type()), matrices_of(sum.a), matrices_of(b), matrices_of(sum.c),
                    matrices_of(sum.u), matrices_of(v), int(sum.last), result.mutable_data_ptr(), b.size(0),
                    sum.a.size(1), b.size(1), b.size(2)},
                   on_torchs_threads(host_machine()));
  return result;
}

// exp(a + b + c) as three factors, so that an ordinary product can sum it.
struct Factorised {
  at::Tensor a, b, c;
};

// Nothing if the product is small, or if that would lose terms that matter.
std::optional<Factorised> factorised(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c) {
  constexpr int64_t kLeastSide = 12, kLeastProducts = 1 << 19;
  constexpr double kLargestShift = 1e4, kLargestExponent = 30;
  if (std::min({a.size(1), a.size(2), b.size(2)}) < kLeastSide || a.numel() * b.size(2) < kLeastProducts)
    return std::nullopt;
  const auto shift_of = [](const at::Tensor& operand, int axis) {
    return operand.amax(axis, true).nan_to_num_(HUGE_VAL, HUGE_VAL, 0);
  };
  const at::Tensor row_shift = shift_of(a, 2), column_shift = shift_of(b, 1);
  const at::Tensor exponent = c.add(row_shift).add_(column_shift);
  const auto is_below = [](const at::Tensor& values, double limit) {
    return values.max().item<double>() <= limit;
  };
  if (!is_below(row_shift.abs(), kLargestShift) || !is_below(column_shift.abs(), kLargestShift) ||
      !is_below(exponent, kLargestExponent))
    return std::nullopt;
  return Factorised{a.sub(row_shift).exp_(), b.sub(column_shift).exp_(), exponent.exp_()};
}

}  // namespace

at::Tensor compute_product(const at::Tensor& a, const at::Tensor& b, Semiring semiring) {
  check_matrices(a, b);
  if (suit_kernels({a, b})) return multiply_on_kernels(a, b, semiring);
  if (a.size(2) == 0) return new_result(a, b, a.scalar_type()).fill_(empty_sum(a.scalar_type(), semiring));
  return by_blocks(a, b, a.scalar_type(), [&](const Block& block) {
    const at::Tensor left = block.of_left(a), right = block.of_right(b);
    const at::Tensor terms = a.is_floating_point() ? left.add(right) : add_integers(left, right, semiring);
    return semiring == Semiring::Log       ? terms.logsumexp(2)
           : semiring == Semiring::MaxPlus ? terms.amax(2)
                                           : terms.amin(2);
  });
}

at::Tensor compute_best_terms(const at::Tensor& a, const at::Tensor& b) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  check_matrices(a, b);
  check_floats(a);
  if (!suit_kernels({a, b}))
    return by_blocks(a, b, at::kLong,
                     [&](const Block& block) { return block.of_left(a).add(block.of_right(b)).argmax(2); });
  if (a.size(1) > b.size(2)) return compute_best_terms(b.mT(), a.mT()).mT().contiguous();
  const at::Tensor left = a.contiguous(), right = b.contiguous(), indices = new_result(a, b, at::kLong);
  cpu::find_best_terms({*element_of(a.scalar_type()), left.const_data_ptr(), right.const_data_ptr(),
                        indices.mutable_data_ptr<int64_t>(), a.size(0), a.size(1), a.size(2), b.size(2)},
                       on_torchs_threads(host_machine()));
  return indices;
}

std::optional<std::array<at::Tensor, 2>> try_both_gradients(const Weighing& terms,
                                                            const at::Tensor& cotangent) {
  const auto shares = suit_kernels({terms.a, terms.b}) ? factorised(terms.a, terms.b, terms.c) : std::nullopt;
  if (!shares) return std::nullopt;
  const at::Tensor weights = shares->c.mul_(cotangent);
  return std::array{multiply_on_kernels(weights, shares->b.mT(), Semiring::Plain).mul_(shares->a),
                    multiply_on_kernels(shares->a.mT(), weights, Semiring::Plain).mul_(shares->b)};
}

at::Tensor compute_weighing(const Weighing& sum) {
  check_matrices(sum.a, sum.b);
  check_matrices(sum.u, sum.b);
  check_matrices(sum.a, sum.v);
  check_matrices(sum.c, sum.b.mT());
  check_floats(sum.a);
  TORCH_CHECK(sum.u.sizes() == sum.a.sizes() && sum.v.sizes() == sum.b.sizes() &&
                  sum.c.size(1) == sum.a.size(1) && sum.last >= 0 && sum.last <= 2,
              "the arguments of weigh_terms do not fit");
  if (suit_kernels({sum.a, sum.b})) {
    const auto shares = factorised(sum.a, sum.b, sum.c);
    if (!shares) return weigh_on_kernel(sum);
    return multiply_on_kernels(shares->a.mul_(sum.u), shares->b.mul_(sum.v), Semiring::Plain).mul_(shares->c);
  }
  return by_blocks(sum.a, sum.b, sum.a.scalar_type(), [&](const Block& block) {
    std::array parts = {block.of_left(sum.a), block.of_right(sum.b), block.of_result(sum.c).unsqueeze(2)};
    std::swap(parts[sum.last], parts[2]);
    const at::Tensor weights = block.of_left(sum.u).mul(block.of_right(sum.v));
    const at::Tensor shares = parts[0].add(parts[1]).add_(parts[2]).clamp_max_(0).exp_();
    return shares.mul_(weights).masked_fill_(weights.eq(0), 0).sum(2);
  });
}

}  // namespace fasteinsum::semirings
