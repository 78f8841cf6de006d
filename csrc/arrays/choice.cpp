#include "arrays/choice.h"

#include "arrays/entry.h"

namespace fasteinsum::arrays {
namespace {

// In cycles of one core, on the scale of cpu/costs.h. Measured on Zen 5, with NumPy 2.4.
constexpr double kOurCall = 2800, kKronCall = 24000;
constexpr double kCopiedElement = 1, kMultipliedElement = 0.5, kMultipliedRun = 15;

std::optional<Element> common_element(PyArrayObject* a, PyArrayObject* b) {
  if (PyArray_DESCR(a) == PyArray_DESCR(b)) return element_of(PyArray_DESCR(a));
  return element_of(as_dtype(owned(PyArray_PromoteTypes(PyArray_DESCR(a), PyArray_DESCR(b)))));
}

double converting(PyArrayObject* operand, Element type) {
  return element_of(PyArray_DESCR(operand)) == type ? 0 : PyArray_SIZE(operand) * kCopiedElement;
}

Route route_of(const Product& product, const Matrices& of, Element type, int most_axes, bool suits_blas) {
  if (type < Element::F32 || (of.k == 1 && product.kind == Product::Stacked)) return Route::NumpyLoop;
  if (product.kind == Product::Dot ? most_axes > 2 : of.m * of.n == 1 && of.batch > 1)
    return Route::NumpyDots;
  // Matrices that do not suit BLAS are copied for it, except beside a vector.
  return suits_blas || std::min(of.m, of.n) > 1 ? Route::NumpyGemm : Route::NumpyLoop;
}

double by_multiplying(PyArrayObject* a, PyArrayObject* b) {
  const double outputs = double(PyArray_SIZE(a)) * PyArray_SIZE(b);
  return kKronCall + outputs * (kMultipliedElement + kMultipliedRun / PyArray_DIM(b, PyArray_NDIM(b) - 1));
}

}  // namespace

Matrices::Matrices(const Product& product, PyArrayObject* a, PyArrayObject* b)
    : left_axes(std::min(PyArray_NDIM(a), product.left_axes)),
      right_axes(std::min(PyArray_NDIM(b), product.right_axes)) {
  if (product.kind == Product::Kron) {
    is_valid = PyArray_IS_C_CONTIGUOUS(a) && PyArray_IS_C_CONTIGUOUS(b);  // or else NumPy chooses the layout
    return;
  }
  // Axes count from the end, and an absent one has size 1.
  const auto size = [](PyArrayObject* x, int back) {
    return back > PyArray_NDIM(x) ? 1 : PyArray_DIM(x, PyArray_NDIM(x) - back);
  };
  const auto stride = [](PyArrayObject* x, int back) {
    return back > PyArray_NDIM(x) ? 0 : PyArray_STRIDE(x, PyArray_NDIM(x) - back) / PyArray_ITEMSIZE(x);
  };
  k = size(a, 1);
  is_valid = k == size(b, right_axes) &&
             (product.takes_vectors || left_axes + right_axes == product.left_axes + product.right_axes);
  left_runs_along_sum = stride(a, 1) == 1;
  right_runs_along_sum = stride(b, right_axes) == 1;
  if (product.kind == Product::Dot) {
    m = PyArray_SIZE(a) / k;
    n = PyArray_SIZE(b) / size(b, right_axes);
    return;
  }
  m = left_axes == 2 ? size(a, 2) : 1;
  n = right_axes == 2 ? size(b, 1) : 1;
  left_suits_blas = suits_blas(m, stride(a, 2), k, stride(a, 1));
  right_suits_blas = suits_blas(k, stride(b, right_axes), n, stride(b, 1));
  for (int axis = 1; axis <= std::max(PyArray_NDIM(a) - left_axes, PyArray_NDIM(b) - right_axes); ++axis) {
    const int64_t left = size(a, left_axes + axis), right = size(b, right_axes + axis);
    is_valid &= left == right || left == 1 || right == 1;
    batch *= std::max(left, right);
  }
}

Estimate estimate(const Product& product, const Matrices& of, PyArrayObject* a, PyArrayObject* b) {
  const Element type = common_element(a, b).value();
  const double converted = converting(a, type) + converting(b, type);
  const auto against = [&](Effort effort, const Stack& stack) -> Estimate {
    effort.serial += converted;
    const double bytes =
        (stack.batch * stack.m * stack.n + PyArray_SIZE(a) + PyArray_SIZE(b)) * bytes_of(type);
    return {most_cycles_to_win({effort, stack, kOurCall, bytes}, machine_for_arrays(thread_count())),
            effort.shared > 0};
  };
  if (product.kind == Product::Kron)
    return against({by_multiplying(a, b)}, {type, 1, PyArray_SIZE(a), 1, PyArray_SIZE(b)});

  const bool suits_blas = converted > 0 || (of.left_suits_blas && of.right_suits_blas);
  const Route route = route_of(product, of, type, std::max(PyArray_NDIM(a), PyArray_NDIM(b)), suits_blas);
  const bool is_one_gemm = route == Route::NumpyGemm && of.batch == 1 && converted == 0 && suits_blas;
  if (is_one_gemm && of.k > 1) return {0, false};  // what NumPy is good at
  const Stack stack = {type, of.batch, of.m, of.k, of.n, of.left_runs_along_sum, of.right_runs_along_sum};
  Effort effort = effort_of(route, numpys_blas(), stack);
  if (route == Route::NumpyGemm)
    effort.serial +=
        of.batch * of.k * (of.m * !of.left_suits_blas + of.n * !of.right_suits_blas) * kCopiedElement;
  return against(effort, stack);
}

double cycles_of_leading_blas(const Expression& expression, PyArrayObject* a, PyArrayObject* b) {
  if (numpys_blas() == Blas::OpenBlas || PyArray_DESCR(a) != PyArray_DESCR(b) ||
      !element_of(PyArray_DESCR(a)))
    return INFINITY;
  int64_t terms = 1;
  for (int axis = 0; int label : expression.terms[kLeft]) {
    if (const int64_t size = PyArray_DIM(a, axis++); label >= expression.rank && size > 0) terms *= size;
  }
  const Stack stack = {*element_of(PyArray_DESCR(a)), 1, PyArray_SIZE(a) / terms, terms,
                       PyArray_SIZE(b) / terms};
  if (!blas_leads(numpys_blas(), stack)) return INFINITY;
  return price_blas(numpys_blas(), stack) +
         (PyArray_SIZE(a) + PyArray_SIZE(b)) * kCopiedElement * thread_count();
}

}  // namespace fasteinsum::arrays
