// What addmm and its kin add to a product, and when we can give torch's answer for that.
#pragma once

#include <ATen/ExpandUtils.h>

#include "platform/float_state.h"
#include "torch/autograd/stages.h"
#include "torch/run.h"

namespace fasteinsum {

// beta * addend + alpha * (a @ b)
struct Sum {
  const at::Tensor& addend;
  const at::Scalar &beta, &alpha;

  bool suits(const at::Tensor& a, at::IntArrayRef shape) const {
    // With alpha at 0, BLAS does not read the matrices.
    const bool has_usual_factors =
        !alpha.isComplex() && !beta.isComplex() && !alpha.isBoolean() && !beta.isBoolean() &&
        alpha.toDouble() != 0 &&
        std::abs(alpha.toDouble()) + std::abs(beta.toDouble()) < std::numeric_limits<at::Half>::max();
    // These make -0 of a zero, or not, by the order in which BLAS applies them.
    const bool negates_zeros =
        has_usual_factors && (beta.toDouble() < 0 || (alpha.toDouble() < 0 && beta.toDouble() == 0));
    // Some of torch's loops round a factor to float16, and ignore the addend if beta becomes 0.
    const auto is_tiny = [](const at::Scalar& x) {
      return x.toDouble() != 0 && std::abs(x.toDouble()) < std::numeric_limits<at::Half>::min();
    };
    if (has_usual_factors && a.scalar_type() == at::kHalf && (is_tiny(alpha) || is_tiny(beta))) return false;
    return has_usual_factors && !negates_zeros && !is_integer(*element_of(a.scalar_type())) &&
           addend.dtype() == a.dtype() && !obstacle({a, addend}) &&
           at::is_expandable_to(addend.sizes(), shape);
  }

  // BLAS may start from the addend, and so keep a -0 to which every product is -0. Our sums start from +0.
  bool may_keep_negative_zero(const at::Tensor& a, const at::Tensor& b) const {
    if (beta.equal(0)) return false;
    const auto is_in_addend = [&] {
      return holds_zero(addend, addend.is_conj() || addend.is_neg() ? Zero::Any : Zero::Negative);
    };
    const auto is_in_first_terms = [&] {
      return holds_zero(a.select(-1, 0), Zero::Any) ||
             holds_zero(b.select(b.dim() > 1 ? -2 : 0, 0), Zero::Any);
    };
    if (alpha.toDouble() < 0) return is_in_addend();  // which makes -0 of a sum of ours that cancels
    constexpr int64_t kElementsAsDearAsViews = 1 << 14;
    return addend.numel() <= kElementsAsDearAsViews ? is_in_addend() && is_in_first_terms()
                                                    : is_in_first_terms() && is_in_addend();
  }

  // For a result of this rank, along whose other axes it repeats.
  at::DimVector strides_in(size_t rank) const {
    at::DimVector strides(rank - addend.dim());
    for (int64_t axis = 0; axis < addend.dim(); ++axis)
      strides.push_back(addend.size(axis) == 1 ? 0 : addend.stride(axis));
    return strides;
  }
};

// BLAS may apply alpha to an operand and start from the addend, where we bring both to the finished sum. So
// our sum can leave the range of its dtype although the original's does not. As in cpu/refinements/range.h,
// either side can rule that out.
class RescaledSum {
 public:
  RescaledSum(const at::Tensor& a, const at::Tensor& b, const Sum* sum)
      : a_(a),
        b_(b),
        alpha_(sum ? std::abs(sum->alpha.toDouble()) : 1),
        addend_may_cancel_(sum && !sum->beta.equal(0) && a.scalar_type() != at::kHalf) {}

  // An update in place has to keep what it overwrites, or else know before it runs.
  bool may_run(const at::Tensor& out, bool is_in_place) {
    constexpr int64_t kProductsWorthAScan = 32;  // for each element
    constexpr size_t kMostKeptBytes = 1 << 20;
    if (alpha_ == 1 && !addend_may_cancel_) return is_settled_ = true;
    const int64_t elements = a_.numel() + b_.numel();
    const bool has_small_operands = elements <= out.numel();
    if (is_in_place && !has_small_operands && out.nbytes() <= kMostKeptBytes) kept_ = out.clone();
    is_settled_ = is_in_place ? !kept_.defined() : has_small_operands && alpha_ != 1;
    platform::clear_float_faults();
    if (!is_settled_) return true;
    const bool is_affordable =
        has_small_operands || elements * kProductsWorthAScan <= out.numel() * a_.size(-1);
    return is_affordable && operands_are_safe();
  }

  // If not, `out` is fit for the original to run on.
  bool keeps_result(const at::Tensor& out) const {
    if (is_settled_ || was_in_range(out)) return true;
    if (kept_.defined()) out.copy_(kept_);
    return false;
  }

 private:
  static cpu::Machine machine() { return on_torchs_threads(host_machine()); }
  bool was_in_range(const at::Tensor& out) const {
    if (alpha_ == 1) return !(platform::float_faults() & platform::kOverflow);
    return cpu::result_is_in_range(scanned(out), a_.size(-1) * std::max(alpha_, 1.0), machine()) ||
           operands_are_safe();
  }
  bool operands_are_safe() const {
    return cpu::products_are_in_range(scanned(a_), scanned(b_), a_.size(-1), machine());
  }

  const at::Tensor &a_, &b_;
  double alpha_;
  bool addend_may_cancel_;  // float16 is summed in float32, which has room to spare
  bool is_settled_ = false;
  at::Tensor kept_;
};

}  // namespace fasteinsum
