#include "arrays/entry.h"

#include "arrays/operands.h"
#include "engine/advice.h"
#include "engine/host.h"
#include "engine/planning.h"
#include "engine/run.h"
#include "engine/sparse.h"
#include "python/signals.h"

namespace fasteinsum::arrays {
namespace {

Outcome decline(const char* obstacle) { return {.obstacle = obstacle}; }

// Null if it names none.
py::object dtype_from(PyObject* given) {
  PyArray_Descr* dtype = nullptr;
  if (!PyArray_DescrConverter(given, &dtype)) PyErr_Clear();
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(dtype));
}

bool can_convert(const Arrays& arrays, PyArray_Descr* dtype, NPY_CASTING casting) {
  return ranges::all_of(arrays.all(), [&](PyArrayObject* array) {
    return PyArray_DESCR(array) == dtype ||
           PyArray_CanCastTypeTo(PyArray_DESCR(array), dtype, std::min(casting, NPY_SAFE_CASTING));
  });
}

bool suit_semirings(const Arrays& arrays, PyArray_Descr* dtype) {
  const auto is_empty = [](PyArrayObject* array) { return PyArray_SIZE(array) == 0; };
  return ranges::none_of(arrays.all(), is_empty) &&
         (!PyDataType_ISUNSIGNED(dtype) || dtype->type_num == NPY_UINT8);
}

ResultOrder result_order_for(const Arrays& arrays, const Manner& manner) {
  const auto all_have = [&](int flag) {
    return ranges::all_of(arrays.all(), [&](PyArrayObject* array) { return PyArray_CHKFLAGS(array, flag); });
  };
  switch (manner.order) {
    case 'C': return ResultOrder::Rows;
    case 'F': return ResultOrder::Columns;
    case 'A': return all_have(NPY_ARRAY_F_CONTIGUOUS) ? ResultOrder::Columns : ResultOrder::Rows;
    default:
      return manner.prefers_rows && all_have(NPY_ARRAY_C_CONTIGUOUS) ? ResultOrder::Rows : ResultOrder::Usual;
  }
}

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

bool sums_one_term(const Expression& expression, const Arrays& arrays) {
  for (size_t i = 0; i < expression.terms.size(); ++i) {
    for (size_t axis = 0; int label : expression.terms[i]) {
      if (arrays.operands[i].sizes[axis++] == 1 && label >= expression.rank) return true;
    }
  }
  return false;
}

// In some calls NumPy's answer depends on the steps that it takes, and not only on the equation. This says
// why it has to run such a call, or is nullptr.
const char* quirk_of_original(const Plan& plan, const Arrays& arrays, PyArray_Descr* dtype,
                              const Keywords& keywords, const Manner& manner) {
  const Expression& expression = *plan.expression;
  const bool in_pairs = manner.is_in_pairs();
  // It asks whether the operands of its last step are in Fortran's order, once their diagonals are taken.
  if (manner.order == 'A' &&
      ((in_pairs && arrays.all().size() > 2) || ranges::any_of(expression.terms, has_repeats)))
    return "order='A', with a diagonal or an intermediate";
  if (!in_pairs) return nullptr;
  const auto is_real = [](const Operand& operand) { return !is_complex(operand.type); };
  const bool has_real_step =
      is_complex(plan.type) && arrays.all().size() > 2 && ranges::any_of(arrays.operands, is_real);
  if (plan.original.ends_in_product && (has_real_step || sums_one_term(expression, arrays)))
    return "a step that decides the sign of a zero";
  // Some releases ignore it in the steps that go to BLAS.
  if (keywords.dtype && !PyArray_EquivTypes(as_dtype(arrays.promoted_dtype()), dtype))
    return "a dtype, with optimize";
  return may_have_narrow_step(expression, arrays, dtype) ? "a step in a narrower dtype, with optimize"
                                                         : nullptr;
}

Outcome run(const Plan& plan, const Arrays& arrays, py::object&& result, const Call& call) {
  const Buffer target = {PyArray_BYTES(as_array(result))};
  const std::optional<Scaling>& scaling = call.keywords.scaling;
  GilRelease gil;
  if (plan.program->cycles() >= kCyclesOfLongWork) gil.release();
  platform::clear_float_faults();
  const bool is_in_range = run_at(
      {plan, arrays.buffers.data(), target, scaling ? &*scaling : nullptr, poll_signals}, arrays.operands);
  if (!is_in_range) return decline(kOutOfRange);
  return {.result = std::move(result), .float_faults = platform::float_faults()};
}

Outcome compute(const Plan& plan, const Call& call, const Manner& manner, const Arrays& arrays,
                PyArray_Descr* dtype) {
  PyArrayObject* const out = as_array(call.keywords.out);
  if (const char* quirk = quirk_of_original(plan, arrays, dtype, call.keywords, manner))
    return decline(quirk);
  if (out && !ranges::equal(sizes_of(out), plan.sizes)) return decline("an out of another shape");
  if (plan.checks_range && call.keywords.adds_to_out())
    return decline("beta, with steps that may have to run again");
  // NumPy's steps in pairs come from a loop in Python, which Ctrl-C can end.
  const bool is_loop = manner.is_in_pairs() && arrays.all().size() > 2 && !out;
  const Uninterrupted like_original(manner.stands_in() && !is_loop);
  py::object result = out ? owned(Py_NewRef(out)) : allocate_result(plan.sizes, plan.strides, dtype);
  return run(plan, arrays, std::move(result), call);
}

bool errstate_heeds(int faults) {
  if (!faults) return false;
  const py::object state = owned(try_calling(py::module_::import("numpy").attr("geterr")));
  const auto heeds = [&](int fault, const char* name) {
    return (faults & fault) && text_of(state[name].ptr()) != "ignore";
  };
  return heeds(platform::kOverflow, "over") || heeds(platform::kUnderflow, "under") ||
         heeds(platform::kInvalid, "invalid");
}

Outcome plan_and_run(const Call& call, const Manner& manner, const Arrays& arrays, PyArray_Descr* dtype,
                     ResultOrder order) {
  const Keywords& keywords = call.keywords;
  PyArrayObject* const out = as_array(keywords.out);
  Request request = {
      .threads = std::max(std::min(thread_count(), manner.most_threads), 1),
      .type = element_of(dtype),
      .result_order = order,
      .may_view = !out && !keywords.scaling && PyArray_DESCR(arrays.all()[0])->type_num == dtype->type_num,
      .scaled = keywords.scaling.has_value(),
      .semiring = keywords.semiring,
      .spelling = manner.spelling,
      .memory_limit = manner.stands_in() ? limit_of_patch.load() : keywords.memory_limit,
      .cuts = keywords.cuts,
      .decision = manner.decision};
  request.spelling.wakes_blas &= !is_integer(*request.type) && !is_half(*request.type);
  if (!manner.strides.empty()) {
    request.result_order = ResultOrder::Exact;
    request.strides = manner.strides;
  }
  int64_t out_strides[NPY_MAXDIMS];
  if (out) {
    count_strides(out, out_strides);
    request.result_order = ResultOrder::Exact;
    request.strides = {out_strides, sizes_of(out).size()};
  }
  const SharedPlan plan = plan_call(binding(), call.equation, arrays.operands, keywords.order, request);
  if (!plan) return decline("a product on which NumPy is as fast");
  Outcome outcome = plan->is_view() ? Outcome{view_of(*plan->expression, arrays.all()[0])}
                                    : compute(*plan, call, manner, arrays, dtype);
  if (outcome.result && manner.is_in_pairs() && !keywords.adds_to_out() &&
      errstate_heeds(outcome.float_faults))
    return decline("a fault that numpy.errstate heeds");
  if (outcome.result) note_call(*plan, manner.spelling);
  return outcome;
}

}  // namespace

Outcome einsum(const Call& call, const Manner& manner) {
  const Keywords& keywords = call.keywords;
  if (!suits_processor()) return decline("no kernels for this processor");
  if (keywords.out && !PyArray_Check(keywords.out)) return decline("an out that is no array");
  Arrays arrays;
  if (!arrays.take(call.operands)) return decline("an operand that is no array");
  if (const char* found = arrays.obstacle()) return decline(found);

  PyArrayObject* const out = as_array(keywords.out);
  const py::object chosen = keywords.dtype ? dtype_from(keywords.dtype) : arrays.promoted_dtype();
  PyArray_Descr* const dtype = as_dtype(chosen);
  if (!dtype || !element_of(dtype)) return decline("a dtype or byte order without kernels");
  if (!can_convert(arrays, dtype, manner.casting))
    return decline("a conversion that loses something, or that casting= forbids");
  if (!keywords.can_scale(*element_of(dtype))) return decline("a factor that the dtype cannot hold");
  if (out && !(PyArray_EquivTypes(PyArray_DESCR(out), dtype) && may_write_into(out, arrays)))
    return decline("an out that has another dtype, or overlaps");

  PyArrayObject* const first = arrays.all()[0];
  if (call.operands.size() == 1 && !is_addressable(first) && !out && !keywords.scaling &&
      PyArray_EquivTypes(PyArray_DESCR(first), dtype)) {
    // The kernels would read a copy, and a view of that would lose what is written to it.
    if (py::object view = try_view(call)) return {std::move(view)};
  }
  if (manner.stands_in() && arrays.bytes_to_copy() > std::min(kUnaskedBytes, limit_of_patch.load()))
    return decline("a large array that is not aligned");
  const ResultOrder order = result_order_for(arrays, manner);  // of the arrays themselves, not of copies
  arrays.read();
  arrays.operands[0].conjugated = manner.conjugates_first && is_complex(arrays.operands[0].type);
  if (keywords.semiring != Semiring::Plain && !suit_semirings(arrays, dtype))
    return decline("an empty array or a wide unsigned dtype, in a semiring");
  if (!call.has_its_shapes(arrays.operands)) return decline("other shapes than the plan's");
  return plan_and_run(call, manner, arrays, dtype, order);
}

py::object sparse_einsum(const SparseExpression& expression, Objects operands, const Keywords& keywords) {
  Arrays arrays;
  if (!suits_processor() || !arrays.take(operands) || arrays.obstacle())
    throw Mistake("the sparse kernels cannot read these arrays");
  arrays.read();
  const Request request = {.threads = thread_count(),
                           .semiring = keywords.semiring,
                           .spelling = spellings::kOwnOnArrays,
                           .memory_limit = keywords.memory_limit};
  const SparseCall call(binding(), expression, arrays.operands, request);
  py::object result =
      allocate_result(call.result_sizes(), call.plan().strides, PyArray_DESCR(arrays.all()[0]));
  GilRelease gil;
  if (call.is_long()) gil.release();
  call.run(arrays.buffers.data(), {PyArray_BYTES(as_array(result))}, poll_signals);
  note_call(call.plan(), request.spelling);
  return result;
}

py::object try_view(const Call& call) {
  Arrays arrays;
  if (!arrays.take(call.operands)) return {};
  arrays.read_sizes();
  const auto expression = parse(binding(), call.equation, arrays.operands);
  Sizes sizes;
  const bool is_view = expression->only_reorders() && bind_sizes(*expression, arrays.operands, sizes);
  return is_view && call.has_its_shapes(arrays.operands) ? view_of(*expression, arrays.all()[0])
                                                         : py::object();
}

py::object deliver(Outcome&& outcome, const Keywords& keywords) {
  if (!outcome.result) return py::none();
  return keywords.out ? std::move(outcome.result) : owned(PyArray_Return(as_array(outcome.result.release())));
}

}  // namespace fasteinsum::arrays
