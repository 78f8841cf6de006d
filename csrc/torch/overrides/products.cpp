// torch's own products as more spellings of an einsum. All but matmul and vecdot are taken below autograd, so
// torch's nodes save what they always do, and their gradients come back here as further products.
#include <ATen/ops/_addmm_activation_ops.h>
#include <ATen/ops/_trilinear_ops.h>
#include <ATen/ops/_unsafe_view_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/addmv_ops.h>
#include <ATen/ops/baddbmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/dot_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/linalg_vecdot_native.h>
#include <ATen/ops/linalg_vecdot_ops.h>
#include <ATen/ops/matmul_native.h>
#include <ATen/ops/matmul_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/mv_ops.h>
#include <ATen/ops/sum_ops.h>

#include "torch/overrides/addends.h"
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

// Most products are passed on, so that is decided first.
bool may_take(Decision& decision, Tensor a, Tensor b, Circumstances with) {
  if (!is_plain_on_cpu(a) || !is_plain_on_cpu(b) || (with.addend && !is_plain_on_cpu(*with.addend)) ||
      (with.out && !is_plain_on_cpu(*with.out)))
    return false;
  with.has_backward =
      !with.spelling.is_below_autograd && (a.requires_grad() || b.requires_grad()) && needs_gradient({a, b});
  return may_gain_on_torch(decision, a, b, with) && is_usual({a, b}) &&
         (!with.has_backward || plan_gains(decision, a, b, with.spelling));
}

at::Tensor aten_matmul(Tensor a, Tensor b) {
  Decision decision;
  if (products.is_on() && b.dim() > 2 && a.dim() > 0 && may_take(decision, a, b, {spellings::kMatmul}) &&
      !has_rival<op::bmm, op::mm, op::mv>()) {
    const auto original = [](at::TensorList two) { return at::native::matmul(two[0], two[1]); };
    const auto expression = expression_of_product(a.dim(), b.dim());
    const Options options = {.type = element_of(a.scalar_type()),
                             .spelling = spellings::kMatmul,
                             .expression = &expression,
                             .decision = &decision};
    if (Answer result = try_einsum(equation_of_product(a, b), {a, b}, options, original)) return *result;
  }
  return at::native::matmul(a, b);
}

// The operands' sizes are known to agree. `given` is the `out`, if there is one.
Answer try_product(const std::shared_ptr<const Expression>& expression, Tensor a, Tensor b, const Sum* sum,
                   const at::Tensor* given, const Decision& decision) {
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
                     .expression = &expression,
                     .decision = &decision};
  if (!sum && !given) return try_einsum(equation_of_product(a, b), {a, b}, options, original);

  Sizes shape(a.sizes().begin(), a.sizes().end() - 1);
  if (b.dim() > 1) shape.push_back(b.size(-1));
  if (sum && (!sum->suits(a, shape) || sum->may_keep_negative_zero(a, b))) return std::nullopt;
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

// A product of operands with these ranks, unless one of the operators has a rival.
template <int LeftRank, int RightRank, class... Operators>
Answer attempt_product(DispatchKeySet keys, Tensor a, Tensor b, const Sum* sum = nullptr,
                       const at::Tensor* out = nullptr, bool is_packed = false) {
  if (!products.is_on() || !keys.has(c10::DispatchKey::CPU) || a.dim() != LeftRank || b.dim() != RightRank)
    return std::nullopt;
  Decision decision;
  const Circumstances with = {
      .spelling = spellings::kProduct,
      .addend = sum && !sum->beta.equal(0) ? &sum->addend : nullptr,
      .out = out,
      .is_scaled = sum && !(sum->alpha.equal(1) && (sum->beta.equal(1) || sum->beta.equal(0))),
      .is_in_place = sum && out && out->is_same(sum->addend),
      .is_packed = is_packed};
  if (!may_take(decision, a, b, with) || (LeftRank == 3 && a.size(0) != b.size(0)) ||
      has_rival<Operators...>())
    return std::nullopt;
  static const auto* const expression = new auto(expression_of_product(LeftRank, RightRank));
  return try_product(*expression, a, b, sum, out, decision);
}

template <class Function>
at::Tensor passed_on(Tensor a, Tensor b, const Function& torchs) {
  return pass_on(products.is_on(), [&] { return equation_of_product(a, b); }, torchs, a, b);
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
    return attempt_product<LeftRank, RightRank, Plain, PlainOut, Added, AddedOut, AddedInPlace>(keys, a, b,
                                                                                                sum, out);
  }

  static at::Tensor plain(DispatchKeySet keys, Tensor a, Tensor b) {
    if (Answer result = attempt(keys, a, b, nullptr, nullptr)) return *std::move(result);
    return passed_on(a, b, [&] { return Plain::redispatch(after_backend_select(keys), a, b); });
  }
  static at::Tensor& plain_out(DispatchKeySet keys, Tensor a, Tensor b, at::Tensor& out) {
    if (!attempt(keys, a, b, nullptr, &out))
      passed_on(a, b, [&] { return PlainOut::redispatch(after_backend_select(keys), a, b, out); });
    return out;
  }
  static at::Tensor added(DispatchKeySet keys, Tensor addend, Tensor a, Tensor b, Factor beta, Factor alpha) {
    const Sum sum = {addend, beta, alpha};
    if (Answer result = attempt(keys, a, b, &sum, nullptr)) return *std::move(result);
    return passed_on(
        a, b, [&] { return Added::redispatch(after_backend_select(keys), addend, a, b, beta, alpha); });
  }
  static at::Tensor& added_out(DispatchKeySet keys, Tensor addend, Tensor a, Tensor b, Factor beta,
                               Factor alpha, at::Tensor& out) {
    const Sum sum = {addend, beta, alpha};
    if (!attempt(keys, a, b, &sum, &out))
      passed_on(a, b, [&] {
        return AddedOut::redispatch(after_backend_select(keys), addend, a, b, beta, alpha, out);
      });
    return out;
  }
  static at::Tensor& added_in_place(DispatchKeySet keys, at::Tensor& out, Tensor a, Tensor b, Factor beta,
                                    Factor alpha) {
    const Sum sum = {out, beta, alpha};
    if (!attempt(keys, a, b, &sum, &out))
      passed_on(a, b,
                [&] { return AddedInPlace::redispatch(after_backend_select(keys), out, a, b, beta, alpha); });
    return out;
  }
};

at::Tensor aten_dot(DispatchKeySet keys, Tensor a, Tensor b) {
  if (Answer result = attempt_product<1, 1, op::dot>(keys, a, b)) return *std::move(result);
  return op::dot::redispatch(after_backend_select(keys), a, b);
}

// In the fast path of TransformerEncoderLayer.
at::Tensor aten_addmm_activation(DispatchKeySet keys, Tensor addend, Tensor a, Tensor b, Factor beta,
                                 Factor alpha, bool uses_gelu) {
  const Sum sum = {addend, beta, alpha};
  Answer result =
      a.is_complex() ? std::nullopt : attempt_product<2, 2, op::_addmm_activation>(keys, a, b, &sum);
  if (!result)
    return passed_on(a, b, [&] {
      return op::_addmm_activation::redispatch(after_backend_select(keys), addend, a, b, beta, alpha,
                                               uses_gelu);
    });
  return uses_gelu ? op::gelu_::call(*result, "none") : result->relu_();
}

// What Inductor's freezing makes of a linear layer in float32. It has the weights both packed and as they
// were.
struct MklLinear {
  static constexpr const char *name = "mkl::_mkl_linear", *overload_name = "";
};

at::Tensor mkl_linear(DispatchKeySet keys, Tensor input, Tensor packed, Tensor weights,
                      const std::optional<at::Tensor>& bias, int64_t packed_rows) {
  if (products.is_on() && is_plain_on_cpu(input) && is_plain_on_cpu(weights) && input.dim() > 1 &&
      input.numel() > 0 && input.is_contiguous() && input.scalar_type() == at::kFloat && weights.dim() == 2 &&
      packed.is_mkldnn()) {
    const at::Scalar one = 1;
    const std::optional<Sum> sum = bias ? std::optional<Sum>({*bias, one, one}) : std::nullopt;
    const at::Tensor rows = input.view({-1, input.size(-1)});
    // For any other number of rows, torch calls addmm.
    const Answer result =
        rows.size(0) != packed_rows
            ? std::nullopt
            : attempt_product<2, 2, MklLinear>(keys, rows, weights.t(), sum ? &*sum : nullptr, nullptr, true);
    at::DimVector shape(input.sizes());
    shape.back() = weights.size(0);
    if (result) return op::_unsafe_view::call(*result, c10::fromIntArrayRefSlow(shape));
  }
  static const auto original =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow(MklLinear::name, "")
          .typed<at::Tensor(Tensor, Tensor, Tensor, const std::optional<at::Tensor>&, int64_t)>();
  return original.redispatch(after_backend_select(keys), input, packed, weights, bias, packed_rows);
}

// torch writes out all the products and then sums them. With gradients it keeps doing so.
Answer try_vecdot(Tensor a, Tensor b, int64_t axis) {
  if (!is_plain_on_cpu(a) || !is_plain_on_cpu(b) || a.dtype() != b.dtype() ||
      !(a.is_floating_point() || a.is_complex()))
    return std::nullopt;
  const int rank = std::max(a.dim(), b.dim());
  if (rank < 2 || rank > kLetters || axis < -rank || axis >= rank || a.numel() == 0 || b.numel() == 0)
    return std::nullopt;
  const int summed = (axis + rank) % rank;
  std::vector<Labels> terms(2);
  Labels output;
  double outputs = 1;
  int64_t length = 0;
  for (int label = 0; label < rank; ++label) {
    const auto size_in = [&](Tensor operand, Labels& term) -> int64_t {
      if (rank - label > operand.dim()) return 1;
      term.push_back(label);
      return operand.size(label - rank);
    };
    const int64_t left = size_in(a, terms[kLeft]), right = size_in(b, terms[kRight]);
    if (label == summed ? left != right || left == 1 : left != right && left > 1 && right > 1)
      return std::nullopt;
    if (label == summed) length = left;
    if (label != summed) outputs *= std::max(left, right), output.push_back(label);
  }
  Decision decision;
  decision.depend_on(summed);
  if (!may_gain_on_sum(decision, a, b, outputs, length) || needs_gradient({a, b}) || !is_usual({a, b}) ||
      has_rival<op::linalg_vecdot, op::mul_Tensor, op::sum_dim_IntList>())
    return std::nullopt;
  const auto expression = std::make_shared<const Expression>(renumbered(std::move(terms), output));
  const Options options = {.type = element_of(a.scalar_type()),
                           .spelling = spellings::kMatmul,
                           .expression = &expression,
                           .decision = &decision};
  return try_einsum(spell(*expression), {a.conj(), b}, options, [axis](at::TensorList two) {
    return at::native::linalg_vecdot(two[0].conj(), two[1], axis);
  });
}

at::Tensor aten_vecdot(Tensor a, Tensor b, int64_t axis) {
  const Answer result = products.is_on() ? try_vecdot(a, b, axis) : std::nullopt;
  return result ? *result : at::native::linalg_vecdot(a, b, axis);
}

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
  take_kernel<op::dot, c10::DispatchKey::BackendSelect, aten_dot>(library);
  take_kernel<op::_addmm_activation, c10::DispatchKey::BackendSelect, aten_addmm_activation>(library);
  take_composite<op::linalg_vecdot, aten_vecdot>(library);
  if (c10::Dispatcher::singleton().findSchema({MklLinear::name, ""})) {
    static auto* const mkl =
        new torch::Library(torch::Library::IMPL, "mkl", std::nullopt, __FILE__, __LINE__);
    take_kernel<MklLinear, c10::DispatchKey::BackendSelect, mkl_linear>(*mkl);
  }
}

}  // namespace

void override_matmul(bool on) { products.turn(on); }

}  // namespace fasteinsum
