#include "torch/overrides/dispatcher.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/baddbmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/matmul_native.h>
#include <ATen/ops/matmul_ops.h>

#include "torch/autograd/stages.h"
#include "torch/overrides/choice.h"

namespace fasteinsum {
namespace {

void register_products(torch::Library& library);
Overrides products(register_products);

// Whatever is unusual stays with torch, and so does whatever it might refuse. Most products are passed on, so
// that is decided first.
bool takes(const at::Tensor& a, const at::Tensor& b, Spelling spelling) {
  if (!products.is_on() || !is_plain_on_cpu(a) || !is_plain_on_cpu(b)) return false;
  const bool learns =
      !spelling.is_counted && (a.requires_grad() || b.requires_grad()) && needs_gradient({a, b});
  if (!gains_on_torch(a, b, spelling, learns)) return false;
  const std::array pair = {a, b};
  return !is_standing_aside() && !obstacle_to_call(pair) && !is_transformed(pair) &&
         !autocast_is_on(c10::kCPU);
}

at::Tensor aten_matmul(const at::Tensor& a, const at::Tensor& b) {
  if (b.dim() > 2 && a.dim() > 0 && takes(a, b, spellings::kMatmul)) {
    const auto original = [](at::TensorList two) { return at::native::matmul(two[0], two[1]); };
    const Options options = {.spelling = spellings::kMatmul};
    if (Answer result = try_einsum(matmul_equation(a), {a, b}, options, original)) return *result;
  }
  return at::native::matmul(a, b);
}

bool takes_stacks(const at::Tensor& a, const at::Tensor& b) {
  return a.dim() == 3 && b.dim() == 3 && takes(a, b, spellings::kBmm) && a.size(0) == b.size(0);
}

// These two come after autograd, so torch's own nodes save what they always do, and call them again in
// backward.
at::Tensor aten_bmm(c10::DispatchKeySet keys, const at::Tensor& a, const at::Tensor& b) {
  keys = after_backend_select(keys);
  if (takes_stacks(a, b)) {
    const auto original = [](at::TensorList two) { return two[0].bmm(two[1]); };
    const Options options = {.spelling = spellings::kBmm};
    if (Answer result = try_einsum(matmul_equation(a), {a, b}, options, original)) return *result;
  }
  return at::_ops::bmm::redispatch(keys, a, b);
}

Answer try_baddbmm(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b, const at::Scalar& beta,
                   const at::Scalar& alpha) {
  const int64_t shape[] = {a.size(0), a.size(1), b.size(2)};
  const Element type = *element_of(a.scalar_type());
  // With alpha at 0, BLAS does not read the matrices.
  const bool is_usual =
      !is_integer(type) && !alpha.isComplex() && !beta.isComplex() && alpha.toDouble() != 0 &&
      std::abs(alpha.toDouble()) + std::abs(beta.toDouble()) < std::numeric_limits<float>::max();
  if (!is_usual || obstacle({a, addend}) || addend.dtype() != a.dtype() ||
      !at::is_expandable_to(addend.sizes(), shape))
    return {};
  const at::Tensor out = allocate(shape, contiguous_strides(shape), type, a.device());
  if (beta.toDouble() != 0) out.copy_(addend);
  const Keywords keywords = {.scaling = Scaling{alpha.toDouble(), beta.toDouble()}, .factors = Element::F64};
  const Options options = {.keywords = &keywords, .out = &out, .spelling = spellings::kBmm};
  return try_einsum(matmul_equation(a), {a, b}, options,
                    [=](at::TensorList two) { return addend.baddbmm(two[0], two[1], beta, alpha); });
}

at::Tensor aten_baddbmm(c10::DispatchKeySet keys, const at::Tensor& addend, const at::Tensor& a,
                        const at::Tensor& b, const at::Scalar& beta, const at::Scalar& alpha) {
  const Answer result = takes_stacks(a, b) ? try_baddbmm(addend, a, b, beta, alpha) : std::nullopt;
  return result ? *result
                : at::_ops::baddbmm::redispatch(after_backend_select(keys), addend, a, b, beta, alpha);
}

void register_products(torch::Library& library) {
  take_composite<at::_ops::matmul, aten_matmul>(library, "matmul");
  library.impl("bmm", c10::DispatchKey::BackendSelect, TORCH_FN(aten_bmm));
  library.impl("baddbmm", c10::DispatchKey::BackendSelect, TORCH_FN(aten_baddbmm));
}

}  // namespace

void override_matmul(bool on) { products.turn(on); }

}  // namespace fasteinsum
