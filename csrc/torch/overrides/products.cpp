// torch's own products as more spellings of an einsum. All but matmul are taken below autograd, so torch's
// nodes save what they always do, and their gradients come back here as further products.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_trilinear_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/addmv_ops.h>
#include <ATen/ops/baddbmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/matmul_native.h>
#include <ATen/ops/matmul_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mv_ops.h>

#include "platform/float_state.h"
#include "torch/autograd/stages.h"
#include "torch/overrides/choice.h"
#include "torch/overrides/dispatcher.h"

namespace fasteinsum {
namespace {

namespace op = at::_ops;
using c10::DispatchKeySet;
using Tensor = const at::Tensor&;
using Factor = const at::Scalar&;

void register_products(torch::Library& library);
Overrides products(register_products);

// Whatever is unusual stays with torch, and so does whatever it might refuse.
bool is_usual(at::TensorList operands) {
  return !is_standing_aside() && !obstacle_to_call(operands) && !is_transformed(operands) &&
         !autocast_is_on(c10::kCPU);
}

// Most products are passed on, so that is decided first.
bool takes(Tensor a, Tensor b, Spelling spelling) {
  if (!is_plain_on_cpu(a) || !is_plain_on_cpu(b)) return false;
  const bool learns =
      !spelling.is_below_autograd && (a.requires_grad() || b.requires_grad()) && needs_gradient({a, b});
  return gains_on_torch(a, b, spelling, learns) && is_usual({a, b});
}

at::Tensor aten_matmul(Tensor a, Tensor b) {
  if (products.is_on() && b.dim() > 2 && a.dim() > 0 && takes(a, b, spellings::kMatmul) &&
      !has_rival<op::bmm, op::mm, op::mv>()) {
    const auto original = [](at::TensorList two) { return at::native::matmul(two[0], two[1]); };
    const Expression expression = expression_of_product(a.dim(), b.dim());
    const Options options = {
        .type = element_of(a.scalar_type()), .spelling = spellings::kMatmul, .expression = &expression};
    if (Answer result = try_einsum(equation_of_product(a, b), {a, b}, options, original)) return *result;
  }
  return at::native::matmul(a, b);
}

// beta * addend + alpha * (a @ b)
struct Sum {
  Tensor addend;
  Factor beta, alpha;

  bool suits(Tensor a, at::IntArrayRef shape) const {
    // With alpha at 0, BLAS does not read the matrices.
    const bool has_usual_factors =
        !alpha.isComplex() && !beta.isComplex() && !alpha.isBoolean() && !beta.isBoolean() &&
        alpha.toDouble() != 0 &&
        std::abs(alpha.toDouble()) + std::abs(beta.toDouble()) < std::numeric_limits<at::Half>::max();
    // These make -0 of a zero, or not, by the order in which BLAS applies them.
    const bool negates_zeros =
        has_usual_factors && (beta.toDouble() < 0 || (alpha.toDouble() < 0 && beta.toDouble() == 0));
    // Some of torch's loops round a factor to float16, and ignore the addend if beta becomes 0.
    const auto is_tiny = [](Factor x) {
      return x.toDouble() != 0 && std::abs(x.toDouble()) < std::numeric_limits<at::Half>::min();
    };
    if (has_usual_factors && a.scalar_type() == at::kHalf && (is_tiny(alpha) || is_tiny(beta))) return false;
    return has_usual_factors && !negates_zeros && !is_integer(*element_of(a.scalar_type())) &&
           addend.dtype() == a.dtype() && !obstacle({a, addend}) &&
           at::is_expandable_to(addend.sizes(), shape);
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
  RescaledSum(Tensor a, Tensor b, const Sum* sum)
      : a_(a),
        b_(b),
        alpha_(sum ? std::abs(sum->alpha.toDouble()) : 1),
        addend_may_cancel_(sum && !sum->beta.equal(0) && a.scalar_type() != at::kHalf) {}

  // An update in place has to keep what it overwrites, or else know before it runs.
  bool may_run(Tensor out, bool is_in_place) {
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
  bool keeps_result(Tensor out) const {
    if (is_settled_ || was_in_range(out)) return true;
    if (kept_.defined()) out.copy_(kept_);
    return false;
  }

 private:
  static cpu::Machine machine() { return on_torchs_threads(host_machine()); }
  bool was_in_range(Tensor out) const {
    if (alpha_ == 1) return !(platform::float_faults() & platform::kOverflow);
    return cpu::result_is_in_range(scanned(out), a_.size(-1) * std::max(alpha_, 1.0), machine()) ||
           operands_are_safe();
  }
  bool operands_are_safe() const {
    return cpu::products_are_in_range(scanned(a_), scanned(b_), a_.size(-1), machine());
  }

  Tensor a_, b_;
  double alpha_;
  bool addend_may_cancel_;  // float16 is summed in float32, which has room to spare
  bool is_settled_ = false;
  at::Tensor kept_;
};

// The operands' sizes are known to agree. `given` is the `out`, if there is one.
Answer try_product(const Expression& expression, Tensor a, Tensor b, const Sum* sum,
                   const at::Tensor* given) {
  const auto original = [sum](at::TensorList two) {
    const at::Tensor product = at::native::matmul(two[0], two[1]);
    return !sum                 ? product
           : sum->beta.equal(0) ? product.mul_(sum->alpha)
                                : product.mul_(sum->alpha).add_(sum->addend, sum->beta);
  };
  Keywords keywords;
  Options options = {.keywords = &keywords,
                     .type = element_of(a.scalar_type()),
                     .out = given,
                     .spelling = spellings::kProduct,
                     .expression = &expression};
  if (!sum && !given) return try_einsum(equation_of_product(a, b), {a, b}, options, original);

  Sizes shape(a.sizes().begin(), a.sizes().end() - 1);
  if (b.dim() > 1) shape.push_back(b.size(-1));
  if (sum && !sum->suits(a, shape)) return std::nullopt;
  const bool is_in_place = sum && given && given->is_same(sum->addend);
  if (given && (given->sizes() != shape || given->dtype() != a.dtype() || !may_write_into(*given, {a, b}) ||
                (sum && !is_in_place && !may_write_into(*given, {sum->addend}))))
    return std::nullopt;
  const at::Tensor out =
      given ? *given : allocate(shape, contiguous_strides(shape), *options.type, a.device());
  options.out = &out;
  RescaledSum rescaled(a, b, sum);
  if (!rescaled.may_run(out, is_in_place)) return std::nullopt;
  at::DimVector addend_strides;
  if (sum && !sum->beta.equal(0) && !is_in_place) {
    if (limit_of_patch == kNoLimit && !sum->addend.is_conj() && !sum->addend.is_neg()) {
      options.addend = &sum->addend;
      options.addend_strides = addend_strides = sum->strides_in(shape.size());
    } else {
      out.copy_(sum->addend);
    }
  }
  if (sum && !(sum->alpha.equal(1) && sum->beta.equal(options.addend ? 1 : 0))) {
    keywords.scaling = Scaling{sum->alpha.toDouble(), sum->beta.toDouble()};
    keywords.factors = Element::F64;
  }
  Answer result = try_einsum(equation_of_product(a, b), {a, b}, options, original);
  return result && rescaled.keeps_result(out) ? result : std::nullopt;
}

// The five forms of the product of operands with these ranks.
template <int LeftRank, int RightRank, class Plain, class PlainOut, class Added, class AddedOut,
          class AddedInPlace>
struct Forms {
  static void take(torch::Library& library) {
    take_one<Plain, plain>(library);
    take_one<PlainOut, plain_out>(library);
    take_one<Added, added>(library);
    take_one<AddedOut, added_out>(library);
    take_one<AddedInPlace, added_in_place>(library);
  }

 private:
  template <class Operator, auto Ours>
  static void take_one(torch::Library& library) {
    take_kernel<Operator, c10::DispatchKey::BackendSelect, Ours>(library);
  }

  // torch makes some forms of others, so a rival for one counts for all.
  static Answer attempt(DispatchKeySet keys, Tensor a, Tensor b, const Sum* sum, const at::Tensor* out) {
    const bool is_taken = products.is_on() && keys.has(c10::DispatchKey::CPU) && a.dim() == LeftRank &&
                          b.dim() == RightRank && takes(a, b, spellings::kProduct) &&
                          (LeftRank < 3 || a.size(0) == b.size(0)) &&
                          !has_rival<Plain, PlainOut, Added, AddedOut, AddedInPlace>();
    if (!is_taken) return std::nullopt;
    static const Expression* const expression = new Expression(expression_of_product(LeftRank, RightRank));
    return try_product(*expression, a, b, sum, out);
  }

  static at::Tensor plain(DispatchKeySet keys, Tensor a, Tensor b) {
    if (Answer result = attempt(keys, a, b, nullptr, nullptr)) return *std::move(result);
    return Plain::redispatch(after_backend_select(keys), a, b);
  }
  static at::Tensor& plain_out(DispatchKeySet keys, Tensor a, Tensor b, at::Tensor& out) {
    return attempt(keys, a, b, nullptr, &out) ? out
                                              : PlainOut::redispatch(after_backend_select(keys), a, b, out);
  }
  static at::Tensor added(DispatchKeySet keys, Tensor addend, Tensor a, Tensor b, Factor beta, Factor alpha) {
    const Sum sum = {addend, beta, alpha};
    if (Answer result = attempt(keys, a, b, &sum, nullptr)) return *std::move(result);
    return Added::redispatch(after_backend_select(keys), addend, a, b, beta, alpha);
  }
  static at::Tensor& added_out(DispatchKeySet keys, Tensor addend, Tensor a, Tensor b, Factor beta,
                               Factor alpha, at::Tensor& out) {
    const Sum sum = {addend, beta, alpha};
    return attempt(keys, a, b, &sum, &out)
               ? out
               : AddedOut::redispatch(after_backend_select(keys), addend, a, b, beta, alpha, out);
  }
  static at::Tensor& added_in_place(DispatchKeySet keys, at::Tensor& out, Tensor a, Tensor b, Factor beta,
                                    Factor alpha) {
    const Sum sum = {out, beta, alpha};
    return attempt(keys, a, b, &sum, &out)
               ? out
               : AddedInPlace::redispatch(after_backend_select(keys), out, a, b, beta, alpha);
  }
};

// bilinear and each of its gradients. An operand lacks the axes that its list names, and torch multiplies the
// first two first, once for each index of one axis.
Answer try_trilinear(at::TensorList operands, std::array<at::IntArrayRef, 3> lacking, at::IntArrayRef summed,
                     const Original& original) {
  const int rank = operands[0].dim() + lacking[0].size();
  const auto all_but = [rank](at::IntArrayRef axes) {
    Labels labels;
    for (int axis = 0; axis < rank; ++axis) {
      if (!ranges::count(axes, axis)) labels.push_back(axis);
    }
    return labels;
  };
  const Labels output = all_but(summed);
  std::vector<Labels> terms;
  Sizes sizes(rank);
  for (size_t i = 0; i < operands.size(); ++i) {
    Tensor operand = operands[i];
    const Labels& term = terms.emplace_back(all_but(lacking[i]));
    if (!is_plain_on_cpu(operand) || std::ssize(term) != operand.dim() ||
        term.size() + lacking[i].size() != size_t(rank) || operand.dtype() != operands[0].dtype() ||
        !operand.is_floating_point() || operand.numel() == 0)
      return std::nullopt;
    for (int axis = 0; int label : term) {
      const int64_t size = operand.size(axis++);
      if (const int64_t seen = std::exchange(sizes[label], size); seen != 0 && seen != size)
        return std::nullopt;
    }
  }
  if (output.size() + summed.size() != size_t(rank) || output.empty() || ranges::count(sizes, 0) ||
      !is_usual(operands))
    return std::nullopt;
  const Path path = left_to_right(operands.size());
  return try_einsum(spell(renumbered(terms, output)), operands,
                    {.spelling = spellings::kProduct, .original_path = path}, original);
}

at::Tensor aten_trilinear(DispatchKeySet keys, Tensor a, Tensor b, Tensor c, at::IntArrayRef not_in_a,
                          at::IntArrayRef not_in_b, at::IntArrayRef not_in_c, at::IntArrayRef summed,
                          int64_t unrolled) {
  const auto original = [&](at::TensorList three) {
    return op::_trilinear::redispatch(after_backend_select(keys), three[0], three[1], three[2], not_in_a,
                                      not_in_b, not_in_c, summed, unrolled);
  };
  const bool is_wanted = products.is_on() && unrolled >= 0 && unrolled < a.dim() + std::ssize(not_in_a) &&
                         !has_rival<op::_trilinear, op::bmm>();
  const Answer result =
      is_wanted ? try_trilinear({a, b, c}, {not_in_a, not_in_b, not_in_c}, summed, original) : std::nullopt;
  return result ? *result : original({a, b, c});
}

void register_products(torch::Library& library) {
  take_composite<op::matmul, aten_matmul>(library);
  Forms<2, 2, op::mm, op::mm_out, op::addmm, op::addmm_out, op::addmm_>::take(library);
  Forms<2, 1, op::mv, op::mv_out, op::addmv, op::addmv_out, op::addmv_>::take(library);
  Forms<3, 3, op::bmm, op::bmm_out, op::baddbmm, op::baddbmm_out, op::baddbmm_>::take(library);
  take_kernel<op::_trilinear, c10::DispatchKey::BackendSelect, aten_trilinear>(library);
}

}  // namespace

void override_matmul(bool on) { products.turn(on); }

}  // namespace fasteinsum
