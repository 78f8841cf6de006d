#include "torch/autograd/semirings/operators.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "cpu/kernels/semiring_terms.h"
#include "engine/host.h"
#include "torch/binding.h"
#include "torch/devices/terms.h"
#include "torch/run.h"

namespace fasteinsum::semirings {
namespace {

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

// Views with the axes batch x rows x terms x columns.
at::Tensor as_left(const at::Tensor& matrices) { return matrices.unsqueeze(3); }
at::Tensor as_right(const at::Tensor& matrices) { return matrices.unsqueeze(1); }
at::Tensor as_result(const at::Tensor& matrices) { return matrices.unsqueeze(2); }

at::Tensor in_blocks(at::TensorList factors, at::Tensor result,
                     c10::function_ref<at::Tensor(at::TensorList)> compute) {
  aten::compute_in_blocks(factors, as_result(result), factors[0].size(2), compute);
  return result;
}

cpu::Matrices matrices_of(const at::Tensor& tensor) {
  check_storage(tensor);
  return {tensor.const_data_ptr(), {tensor.stride(0), tensor.stride(1), tensor.stride(2)}};
}

at::Tensor weigh_on_kernel(const Weighing& sum) {
  // The kernel's vectors run along the columns.
  constexpr int64_t kVector = 16;
  if (sum.right.size(2) < std::min(kVector, sum.left.size(1)))
    return weigh_on_kernel(sum.transposed()).mT().contiguous();
  const auto in_rows = [](const at::Tensor& right) {
    return right.stride(2) > 1 ? right.contiguous() : right;
  };
  const at::Tensor b = in_rows(sum.right), v = in_rows(sum.right_weights),
                   result = new_result(sum.left, b, b.scalar_type());
  cpu::weigh_terms({*element_of(b.scalar_type()), matrices_of(sum.left), matrices_of(b),
                    matrices_of(sum.shift), matrices_of(sum.left_weights), matrices_of(v), sum.added_last,
                    result.mutable_data_ptr(), b.size(0), sum.left.size(1), b.size(1), b.size(2)},
                   on_torchs_threads(host_machine()));
  return result;
}

// exp(a + b + c) as three factors, so that an ordinary product can sum it.
struct Factorised {
  at::Tensor left, right, shift;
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
  const at::Tensor result = new_result(a, b, a.scalar_type());
  if (a.size(2) == 0) return result.fill_(aten::empty_sum(a.scalar_type(), semiring));
  return in_blocks({as_left(a), as_right(b)}, result, [&](at::TensorList block) {
    return aten::semiring_sum(aten::semiring_product(block[0], block[1], semiring), {2}, semiring);
  });
}

std::tuple<at::Tensor, at::Tensor> compute_best_terms(const at::Tensor& a, const at::Tensor& b,
                                                      Semiring semiring) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  check_matrices(a, b);
  check_floats(a);
  const bool is_greatest = semiring == Semiring::MaxPlus;
  const at::Tensor indices = new_result(a, b, at::kLong);
  if (a.size(2) == 0) return {compute_product(a, b, semiring), indices.zero_()};
  if (!suit_kernels({a, b})) {
    in_blocks({as_left(a), as_right(b)}, indices, [&](at::TensorList block) {
      const at::Tensor terms = block[0].add(block[1]);
      return is_greatest ? terms.argmax(2, true) : terms.argmin(2, true);
    });
    const at::Tensor values = a.gather(2, indices).add_(b.gather(1, indices));
    return {values, indices.masked_fill_(values.eq(aten::empty_sum(a.scalar_type(), semiring)), a.size(2))};
  }
  if (a.size(1) > b.size(2)) {  // the kernel's vectors run along the columns
    const auto [values, best] = compute_best_terms(b.mT(), a.mT(), semiring);
    return {values.mT().contiguous(), indices.copy_(best.mT())};
  }
  const at::Tensor left = a.contiguous(), right = b.contiguous(), values = new_result(a, b, a.scalar_type());
  cpu::find_best_terms({*element_of(a.scalar_type()), is_greatest, left.const_data_ptr(),
                        right.const_data_ptr(), values.mutable_data_ptr(),
                        indices.mutable_data_ptr<int64_t>(), a.size(0), a.size(1), a.size(2), b.size(2)},
                       on_torchs_threads(host_machine()));
  return {values, indices};
}

std::optional<std::array<at::Tensor, 2>> try_both_gradients(const Weighing& terms,
                                                            const at::Tensor& cotangent) {
  const auto shares = suit_kernels({terms.left, terms.right})
                          ? factorised(terms.left, terms.right, terms.shift)
                          : std::nullopt;
  if (!shares) return std::nullopt;
  const at::Tensor weights = shares->shift.mul_(cotangent);
  return std::array{multiply_on_kernels(weights, shares->right.mT(), Semiring::Plain).mul_(shares->left),
                    multiply_on_kernels(shares->left.mT(), weights, Semiring::Plain).mul_(shares->right)};
}

at::Tensor compute_weighing(const Weighing& sum) {
  check_matrices(sum.left, sum.right);
  check_matrices(sum.left_weights, sum.right);
  check_matrices(sum.left, sum.right_weights);
  check_matrices(sum.shift, sum.right.mT());
  check_floats(sum.left);
  TORCH_CHECK(sum.left_weights.sizes() == sum.left.sizes() &&
                  sum.right_weights.sizes() == sum.right.sizes() && sum.shift.size(1) == sum.left.size(1),
              "the arguments of weigh_terms do not fit");
  if (suit_kernels({sum.left, sum.right})) {
    const auto shares = factorised(sum.left, sum.right, sum.shift);
    if (!shares) return weigh_on_kernel(sum);
    return multiply_on_kernels(shares->left.mul_(sum.left_weights), shares->right.mul_(sum.right_weights),
                               Semiring::Plain)
        .mul_(shares->shift);
  }
  const std::array factors = {as_left(sum.left), as_right(sum.right), as_result(sum.shift),
                              as_left(sum.left_weights), as_right(sum.right_weights)};
  return in_blocks(
      factors, new_result(sum.left, sum.right, sum.left.scalar_type()), [&](at::TensorList block) {
        std::array summands = {block[kLeft], block[kRight], block[kResult]};
        std::swap(summands[sum.added_last], summands.back());
        const at::Tensor shares = summands[0].add(summands[1]).add_(summands[2]).clamp_max_(0).exp_();
        const at::Tensor weights = block[3].mul(block[4]);
        return shares.mul_(weights).masked_fill_(weights.eq(0), 0).sum(2, true);
      });
}

}  // namespace fasteinsum::semirings
