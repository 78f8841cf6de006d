#include "arrays/quirks.h"

namespace fasteinsum::arrays {
namespace {

// In such a dtype a step can wrap, saturate or overflow, where the result's would hold the value.
bool is_narrow(PyArrayObject* array, PyArray_Descr* result) {
  const bool is_short = PyArray_ISINTEGER(array) || PyArray_ISBOOL(array) || PyArray_TYPE(array) == NPY_HALF;
  return is_short && !PyArray_EquivTypes(PyArray_DESCR(array), result);
}

// `labels` are those of each operand.
bool has_sum_of_its_own(const std::vector<Labels>& labels, size_t operand, int rank) {
  return ranges::any_of(labels[operand], [&](int label) {
    const auto holds = [&](const Labels& held) { return ranges::count(held, label) > 0; };
    return label >= rank && std::count_if(labels.begin(), labels.end(), holds) == 1;
  });
}

// In pairs, each step has the dtype of its own operands.
bool may_have_narrow_step(const Expression& expression, const Arrays& arrays, PyArray_Descr* dtype) {
  std::vector<size_t> narrow;
  for (size_t i = 0; i < arrays.all().size(); ++i) {
    if (is_narrow(arrays.all()[i], dtype)) narrow.push_back(i);
  }
  if (narrow.empty()) return false;
  if (narrow.size() >= 2 && arrays.all().size() > 2) return true;
  const std::vector<Labels> labels = labels_along(expression, arrays.operands, {});
  return ranges::any_of(narrow, [&](size_t i) { return has_sum_of_its_own(labels, i, expression.rank); });
}

}  // namespace

const char* quirk_of_original(const Expression& expression, const Arrays& arrays, PyArray_Descr* dtype,
                              const Keywords& keywords, const Manner& manner) {
  const bool in_pairs = manner.is_in_pairs();
  // It asks whether the operands of its last step are in Fortran's order, once their diagonals are taken.
  if (manner.order == 'A' &&
      ((in_pairs && arrays.all().size() > 2) || ranges::any_of(expression.terms, has_repeats)))
    return "order='A', with a diagonal or an intermediate";
  if (!in_pairs) return nullptr;
  // Some releases ignore it in the steps that go to BLAS.
  if (keywords.dtype && !PyArray_EquivTypes(as_dtype(arrays.promoted_dtype()), dtype))
    return "a dtype, with optimize";
  return may_have_narrow_step(expression, arrays, dtype) ? "a step in a narrower dtype, with optimize"
                                                         : nullptr;
}

}  // namespace fasteinsum::arrays
