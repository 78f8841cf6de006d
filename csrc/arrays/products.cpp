#include "arrays/products.h"

#include <pybind11/stl.h>

#include <numeric>

#include "arrays/choice.h"
#include "arrays/entry.h"
#include "arrays/operands.h"
#include "engine/choice.h"
#include "engine/run.h"
#include "python/observer.h"

namespace fasteinsum::arrays {
namespace {

// Whatever is unusual stays with NumPy, and so does whatever it might refuse.
bool is_usual(PyArrayObject* array) {
  constexpr int kMostAxes = kLetters / 2;
  return PyArray_NDIM(array) > 0 && PyArray_NDIM(array) <= kMostAxes && PyArray_SIZE(array) > 0 &&
         element_of(PyArray_DESCR(array)) && !PyDataType_METADATA(PyArray_DESCR(array)) &&
         is_addressable(array);
}

// A product as an einsum.
struct Spelt {
  std::string equation;
  Sizes strides = {};  // of its result, unless that is contiguous
  Sizes shape = {};    // that the result is then given
};

// The matrices of the result are contiguous, and follow each other as those of the operands do.
Sizes strides_of_stack(const Matrices& of, PyArrayObject* a, PyArrayObject* b) {
  const int ranks[] = {PyArray_NDIM(a) - of.left_axes, PyArray_NDIM(b) - of.right_axes},
            rank = std::max(ranks[0], ranks[1]);
  if (rank < 2 || (PyArray_IS_C_CONTIGUOUS(a) && PyArray_IS_C_CONTIGUOUS(b))) return {};
  Expression stack = {{}, rank, rank};
  std::vector<Operand> operands;
  Sizes sizes(rank, 1);
  for (int side = 0; PyArrayObject* array : {a, b}) {
    const size_t axes = ranks[side++];
    Labels& term = stack.terms.emplace_back(axes);
    std::iota(term.begin(), term.end(), rank - axes);
    operands.push_back({{}, sizes_of(array).first(axes), {byte_strides_of(array), axes}});
    for (size_t axis = 0; axis < axes; ++axis)
      sizes[term[axis]] = std::max(sizes[term[axis]], sizes_of(array)[axis]);
  }
  Sizes strides = strides_in_kept_order(stack, operands, sizes);
  for (int64_t& stride : strides) stride *= of.m * of.n;
  if (of.left_axes == 2) strides.push_back(of.n);
  if (of.right_axes == 2) strides.push_back(1);
  return strides;
}

// Each axis of the right operand lies within the left one's axis of the same place from the end.
Spelt spell_kron(PyArrayObject* a, PyArrayObject* b) {
  std::vector<Labels> terms(2);
  Labels output;
  Sizes shape;
  for (int back = std::max(PyArray_NDIM(a), PyArray_NDIM(b)); back > 0; --back) {
    shape.push_back(1);
    for (Side side : {kLeft, kRight}) {
      const std::span<const int64_t> sizes = sizes_of(side == kLeft ? a : b);
      if (back > std::ssize(sizes)) continue;
      terms[side].push_back(output.size());
      output.push_back(output.size());
      shape.back() *= sizes.end()[-back];
    }
  }
  return {spell(renumbered(terms, output)), {}, shape};
}

Spelt spell_product(const Product& product, const Matrices& of, PyArrayObject* a, PyArrayObject* b) {
  constexpr const char* kStacks[2][2] = {{"...j,...j->...", "...j,...jk->...k"},
                                         {"...ij,...j->...i", "...ij,...jk->...ik"}};
  if (product.kind == Product::Kron) return spell_kron(a, b);
  if (product.kind == Product::Stacked)
    return {kStacks[of.left_axes - 1][of.right_axes - 1], strides_of_stack(of, a, b)};
  const int64_t left_axis[] = {-of.left_axes}, right_axis[] = {-of.right_axes};
  return {spell(tensordot_expression(PyArray_NDIM(a), PyArray_NDIM(b), left_axis, right_axis).value())};
}

// From NumPy 2.6 on, dot warns of a stack on its right.
bool may_warn_of_ranks(const Product& product, const Matrices& of, PyArrayObject* b) {
  return product.kind == Product::Dot && of.right_axes == 2 && PyArray_NDIM(b) > 2;
}

// The original says whatever it has to say of such ranks when it is given one element of each.
void warn_like_original(PyArrayObject* a, PyArrayObject* b, PyObject* original) {
  const auto one_element_like = [](PyArrayObject* array) {
    const std::vector<npy_intp> ones(PyArray_NDIM(array), 1);
    return owned(PyArray_ZEROS(ones.size(), ones.data(), NPY_DOUBLE, false));
  };
  const StandingAside from_own_products;
  owned(try_calling(original, one_element_like(a), one_element_like(b)));
}

// Has NumPy run a product that we do not take, where the open profile sees it.
py::object show_passing_on(const Product& product, PyObject* left, PyObject* right, PyObject* original) {
  PyArrayObject *const a = as_array(left), *const b = as_array(right);
  if (product.kind == Product::Kron || !is_usual(a) || !is_usual(b) || !would_open_notes()) return {};
  const Matrices matrices(product, a, b);
  // A warning would name the profile's line, and Python hides a deprecation there.
  if (!matrices.is_valid || may_warn_of_ranks(product, matrices, b)) return {};
  py::object result;
  const auto run = [&] {
    note_passing_on(kNoClearGain);
    const StandingAside from_own_products;
    return result = owned(try_calling(original, py::handle(left), py::handle(right)));
  };
  observe("numpy", spell_product(product, matrices, a, b).equation,
          py::cast(std::vector<py::handle>{left, right}), run, original);
  return result;
}

py::object run_product(const Product& product, Objects operands, PyObject* out, PyObject* original,
                       Decision& decision) {
  PyArrayObject *const a = as_array(operands[0]), *const b = as_array(operands[1]);
  if (!is_usual(a) || !is_usual(b) || is_standing_aside()) return {};
  // NumPy makes x @ x.T exactly symmetric. So do our kernels, but only of real numbers.
  if (PyArray_DATA(a) == PyArray_DATA(b) && PyArray_ISCOMPLEX(a) && product.kind != Product::Kron) return {};
  // For a complex vecmat, BLAS conjugates its result, and so gives -0.
  if (product.conjugates_left && product.right_axes == 2 && (PyArray_ISCOMPLEX(a) || PyArray_ISCOMPLEX(b)))
    return {};
  const Matrices matrices(product, a, b);
  if (!matrices.is_valid || (product.kind == Product::Dot && scales_by_one_number(a, b))) return {};
  const Estimate numpys =
      switches().takes_every_matmul ? Estimate{INFINITY, false} : estimate(product, matrices, a, b);
  if (!decision.allow(numpys.most_cycles)) return {};

  const bool may_warn = may_warn_of_ranks(product, matrices, b);
  if (may_warn && out) return {};  // as an error, the warning would come after `out` has been written

  const Spelt spelt = spell_product(product, matrices, a, b);
  const Keywords keywords = {.out = out};
  Manner manner = {.spelling = spellings::kNumpyProduct,
                   .decision = &decision,
                   .conjugates_first = product.conjugates_left,
                   .strides = spelt.strides};
  manner.spelling.wakes_blas = numpys.wakes_blas;
  manner.spelling.adds_to_zero = product.kind != Product::Kron;
  const auto run = [&]() -> py::object {
    Outcome outcome = einsum({spelt.equation, operands, keywords}, manner);
    if (!outcome.result) return {};
    if (spelt.shape.empty()) return deliver(std::move(outcome), keywords);
    PyArray_Dims shape = {reinterpret_cast<npy_intp*>(const_cast<int64_t*>(spelt.shape.data())),
                          int(spelt.shape.size())};
    return owned(PyArray_Newshape(as_array(outcome.result), &shape, NPY_CORDER));
  };
  py::object result;
  if (is_profiled()) {
    const py::object listed = py::cast(std::vector<py::handle>(operands.begin(), operands.end()));
    observe(
        "numpy", spelt.equation, listed, [&] { return (result = run()) ? result : py::none(); }, original);
  } else {
    result = run();
  }
  if (result && may_warn) warn_like_original(a, b, original);
  return result;
}

int64_t count_elements(PyArrayObject* array) {
  int64_t count = 1;
  for (int64_t size : sizes_of(array)) count *= size;
  return count;
}

// Most products are passed on, so that is decided first.
py::object decide_and_run(const Product& product, PyObject* a, PyObject* b, PyObject* out,
                          PyObject* original) try {
  const bool takes_every = switches().takes_every_matmul;
  Decision decision;
  decision.depend_on(reinterpret_cast<uintptr_t>(product.name) << 16 | thread_count() << 1 | takes_every);
  for (PyArrayObject* array : {as_array(a), as_array(b)})
    decision.depend_on(PyArray_TYPE(array), sizes_of(array), byte_strides_of(array));
  decision.depend_on(uint64_t(limit_of_patch) << 1 |
                     (PyArray_DATA(as_array(a)) == PyArray_DATA(as_array(b))));
  if (out && PyArray_CheckExact(out))
    decision.depend_on(0, sizes_of(as_array(out)), byte_strides_of(as_array(out)));
  if (decision.was_passed_on()) return {};

  // dot refuses an `out` that is not contiguous, and gives a scalar for one without axes.
  const bool suits_out =
      !out || (PyArray_CheckExact(out) && PyArray_NDIM(as_array(out)) > 0 &&
               (product.kind == Product::Stacked || PyArray_IS_C_CONTIGUOUS(as_array(out))));
  return suits_out ? run_product(product, std::array{a, b}, out, original, decision) : py::object();
} catch (const Mistake&) {
  return {};
} catch (const OutOfMemory&) {
  return {};  // NumPy words that error
}

}  // namespace

py::object try_product(const Product& product, PyObject* a, PyObject* b, PyObject* out, PyObject* original) {
  constexpr int64_t kLeastElementsForBlasThreads = 1 << 13;
  if (!PyArray_CheckExact(a) || !PyArray_CheckExact(b)) return {};
  const int64_t elements = count_elements(as_array(a)) + count_elements(as_array(b));
  if (elements < kFewElements && product.kind != Product::Kron && !switches().takes_every_matmul) return {};
  py::object result = decide_and_run(product, a, b, out, original);
  if (!result && elements >= kLeastElementsForBlasThreads) platform::let_own_threads_sleep();
  return result || out || !is_profiled() ? result : show_passing_on(product, a, b, original);
}

}  // namespace fasteinsum::arrays
