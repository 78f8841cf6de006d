// The three operators that steps in a semiring and their derivatives are made of. Each takes batches of
// matrices of one type, `a` with rows and terms and `b` with terms and columns, and gives a batch with rows
// and columns.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/step.h"
#include "torch/tensors.h"

namespace fasteinsum::semirings {

at::Tensor product(const at::Tensor& a, const at::Tensor& b, Semiring semiring);

// The same in max-plus or min-plus, with the index of each result's best term: see
// cpu/kernels/semiring_terms.h.
std::tuple<at::Tensor, at::Tensor> best_terms(const at::Tensor& a, const at::Tensor& b, Semiring semiring);

// As cpu/kernels/semiring_terms.h defines it.
struct Weighing {
  at::Tensor left, right, shift, left_weights, right_weights;
  Side added_last;

  // The same terms, summed over the columns or over the rows, with the cotangent in place of one weight. The
  // shift trades places with that operand.
  Weighing towards_left(const at::Tensor& cotangent) const {
    return {shift, right.mT(), left, cotangent, right_weights.mT(), after_trading(kLeft, kResult)};
  }
  Weighing towards_right(const at::Tensor& cotangent) const {
    return {left.mT(), shift, right, left_weights.mT(), cotangent, after_trading(kRight, kResult)};
  }
  Weighing transposed() const {
    return {right.mT(),         left.mT(),         shift.mT(),
            right_weights.mT(), left_weights.mT(), after_trading(kLeft, kRight)};
  }
  Side after_trading(Side one, Side other) const {
    return added_last == one ? other : added_last == other ? one : added_last;
  }
};
at::Tensor weigh_terms(const Weighing& sum);

// Computes the operators of torch/autograd/semirings/operators.h: on our kernels, or else block by block from
// torch's operators, with no branch on the data.
at::Tensor compute_product(const at::Tensor& a, const at::Tensor& b, Semiring semiring);
std::tuple<at::Tensor, at::Tensor> compute_best_terms(const at::Tensor& a, const at::Tensor& b,
                                                      Semiring semiring);
at::Tensor compute_weighing(const Weighing& sum);

// The gradients of a product in log space share their exponentials. This gives them at once, if it can.
std::optional<std::array<at::Tensor, 2>> try_both_gradients(const Weighing& terms,
                                                            const at::Tensor& cotangent);

// The operators of torch/autograd/semirings/operators.h under autograd and forward mode. Their derivatives
// are made of the same operators, so any order of them works, and none builds the tensor of all terms.
at::Tensor product_with_derivatives(const at::Tensor& a, const at::Tensor& b, Semiring semiring);
std::tuple<at::Tensor, at::Tensor> best_with_derivatives(const at::Tensor& a, const at::Tensor& b,
                                                         Semiring semiring);
at::Tensor weighing_with_derivatives(const Weighing& sum);

}  // namespace fasteinsum::semirings

namespace fasteinsum {

// From left to right in a semiring, by operators that autograd, torch.func and the compilers can see.
// The result is contiguous, and has the call's `type`, or float32 for 16 bits.
at::Tensor contract_in_semiring(const Expression& expression, at::TensorList operands, Semiring semiring,
                                Element type);

}  // namespace fasteinsum
