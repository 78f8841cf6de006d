#include "arrays/choice.h"

#include "engine/choice.h"

namespace fasteinsum::arrays {
namespace {

// In cycles of one core, on the scale of cpu/costs.h. Measured on Zen 5, with NumPy 2.4 and its OpenBLAS.
constexpr double kOurCall = 2500, kKronCall = 20000;
constexpr double kBlasCall = 60, kPackingCall = 200, kPackedElement = 0.4, kBlasDot = 30;
constexpr double kPlainOutput = 3, kPlainProduct = 1, kHalfProduct = 6;  // in NumPy's own loops
constexpr double kContiguousByte = 0.03;                                 // of a dot
constexpr double kCopiedElement = 1, kMultipliedElement = 0.5, kMultipliedRun = 15;

std::optional<Element> common_element(PyArrayObject* a, PyArrayObject* b) {
  if (PyArray_DESCR(a) == PyArray_DESCR(b)) return element_of(PyArray_DESCR(a));
  return element_of(as_dtype(owned(PyArray_PromoteTypes(PyArray_DESCR(a), PyArray_DESCR(b)))));
}

double converting(PyArrayObject* operand, Element type) {
  return element_of(PyArray_DESCR(operand)) == type ? 0 : PyArray_SIZE(operand) * kCopiedElement;
}

// A loop for each output. One on bools ends at the first true term.
double by_plain_loops(const Matrices& of, Element type) {
  const double term = type == Element::Bool  ? 0
                      : type == Element::F16 ? kHalfProduct
                                             : kPlainProduct * (is_complex(type) ? 2 : 1);
  return of.batch * of.m * of.n * (kPlainOutput + of.k * term);
}

double by_dots(const Matrices& of, Element type) {
  const double term = of.are_contiguous_along_sum ? bytes_of(type) * kContiguousByte : kPlainProduct;
  return of.batch * of.m * of.n * (kBlasDot + of.k * term);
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
  are_contiguous_along_sum = stride(a, 1) == 1 && stride(b, right_axes) == 1;
  if (product.kind == Product::Dot) {
    m = PyArray_SIZE(a) / k;
    n = PyArray_SIZE(b) / size(b, right_axes);
    return;
  }
  m = left_axes == 2 ? size(a, 2) : 1;
  n = right_axes == 2 ? size(b, 1) : 1;
  has_contiguous_rows = stride(a, 1) == 1 && stride(b, 1) == 1;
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
  const auto allowing = [&](double cycles, bool wakes_blas = false) -> Estimate {
    return {(converted + cycles) / kLeastGain - kOurCall, wakes_blas};
  };
  if (product.kind == Product::Kron) return allowing(by_multiplying(a, b));
  if (type < Element::F32 || of.k == 1) return allowing(by_plain_loops(of, type));
  if (product.kind == Product::Dot && std::max(PyArray_NDIM(a), PyArray_NDIM(b)) > 2)
    return allowing(by_dots(of, type));
  if (of.m * of.n == 1 && of.batch > 1) return allowing(by_dots(of, type));

  // Matrices that do not suit BLAS are copied for it, except beside a vector.
  const bool is_unsuited = converted == 0 && !(of.left_suits_blas && of.right_suits_blas);
  if (is_unsuited && std::min(of.m, of.n) == 1) return allowing(by_plain_loops(of, type));
  if (of.batch == 1 && converted == 0 && !is_unsuited) return {-INFINITY, false};  // what NumPy is good at
  const double copied =
      of.batch * of.k * (of.m * !of.left_suits_blas + of.n * !of.right_suits_blas) * kCopiedElement;
  // Only for such real matrices does OpenBLAS have kernels that pack nothing.
  const bool packs = std::min(of.m, of.n) > 1 && (is_complex(type) || !of.has_contiguous_rows);
  const double calls = of.batch * (packs ? kPackingCall + (of.m + of.n) * of.k * kPackedElement : kBlasCall);
  const bool is_threaded = double(of.m) * of.k * of.n >= kLeastThreadedProducts;
  const double multiplying = price_blas(numpys_blas(), {type, of.batch, of.m, of.k, of.n});
  return allowing(copied + calls + multiplying / (is_threaded ? thread_count() : 1), is_threaded);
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
  return waited(price_blas(numpys_blas(), stack), thread_count()) +
         (PyArray_SIZE(a) + PyArray_SIZE(b)) * kCopiedElement;
}

}  // namespace fasteinsum::arrays
