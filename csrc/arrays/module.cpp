// The module that needs no torch: arrays, and the engine's own state.
// python/fasteinsum/_extension/_engine.pyi documents each function.
#include <pybind11/stl.h>

#include "arrays/attention.h"
#include "arrays/calls.h"
#include "arrays/entry.h"
#include "arrays/products.h"
#include "cpu/costs.h"
#include "engine/caches.h"
#include "engine/host.h"
#include "engine/pages.h"
#include "engine/run.h"
#include "engine/sparse.h"
#include "platform/float_state.h"
#include "python/planner.h"

namespace fasteinsum {

void throw_python_error() { throw py::error_already_set(); }

namespace arrays {
namespace {

using py::literals::operator""_a;

// `Kinds` has a letter for each argument: t for a tuple, d for a dict, and o for any object.
template <py::object (*Function)(Objects), char... Kinds>
PyObject* fast(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  const auto is_of_kind = [](char kind, PyObject* object) {
    return kind == 'o' || (kind == 't' ? PyTuple_Check(object) : PyDict_Check(object));
  };
  const Objects given(arguments, count);
  if (!ranges::equal(std::array{Kinds...}, given, is_of_kind))
    return PyErr_Format(PyExc_TypeError, "wrong arguments");
  return for_python([&] { return Function(given); });
}

py::object fast_einsum(Objects given) { return try_einsum(items_of(given[0]), given[1]); }
py::object fast_numpy(Objects given) {
  return numpy_einsum(items_of(given[0]), given[1], given[2], given[3]);
}
template <const Spelling& Of>
py::object fast_tensordot(Objects given) {
  return tensordot(given[0], given[1], given[2], Of);
}
py::object fast_kron(Objects given) {
  const py::object result = try_product(kKron, given[0], given[1], nullptr, given[2]);
  return result ? result : py::none();
}
template <const Spelling& Of>
py::object fast_library(Objects given) {
  return library_einsum(items_of(given[0]), given[1], whole_number_of(given[2]).value_or(1), Of);
}

// Python calls an instance through this slot, which skips the frame of Plan.__call__ when it can. Dynamo
// still finds that method, and traces it.
PyObject* call_plan(PyObject* plan, PyObject* operands, PyObject* keywords) {
  return for_python([&] {
    static PyObject *const kPrepared = PyUnicode_InternFromString("_prepared"),
                           *const kCall = PyUnicode_InternFromString("__call__");
    const py::object capsule = owned(PyObject_GetAttr(plan, kPrepared));
    if (PyCapsule_CheckExact(capsule.ptr())) {
      const auto* prepared = static_cast<const Prepared*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
      if (py::object result = prepared->try_call(items_of(operands), keywords); !result.is_none())
        return result;
    }
    const py::object method = owned(PyObject_GetAttr(plan, kCall));
    PyObject* result = nullptr;
    unless_exiting([&] { result = PyObject_Call(method.ptr(), operands, keywords); });
    return owned(result);
  });
}

py::capsule prepare(std::string equation, std::vector<Sizes> shapes, py::dict keywords) {
  return py::capsule(new Prepared(std::move(equation), std::move(shapes), std::move(keywords)),
                     [](void* prepared) { delete static_cast<Prepared*>(prepared); });
}

py::object checked_einsum(std::string_view equation, const py::tuple& operands, const py::dict& given) try {
  Keywords keywords;
  if (!keywords.read(given.ptr())) return py::none();
  Outcome outcome = einsum({equation, items_of(operands.ptr()), keywords, nullptr, true});
  if (outcome.obstacle == kOutOfRange) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
  return deliver(std::move(outcome), keywords);
} catch (const Mistake& mistake) {
  raise_as_einsum_error(mistake);
}

py::capsule prepare_sparse(std::vector<Labels> terms, Labels output,
                           const std::vector<std::tuple<int, Labels, Sizes, bool, int>>& patterns,
                           bool is_one_step) {
  SparseExpression given = {std::move(terms), std::move(output), {}, is_one_step};
  for (const auto& [entry, labels, sizes, is_compressed, leading] : patterns)
    given.patterns.push_back({entry, labels, sizes, is_compressed, leading});
  return py::capsule(new SparseExpression(SparseExpression::unpacked(given.packed())),  // which checks it
                     [](void* made) { delete static_cast<SparseExpression*>(made); });
}

py::object fast_sparse(Objects given) try {
  const auto* expression = static_cast<const SparseExpression*>(PyCapsule_GetPointer(given[0], nullptr));
  if (!expression) throw_python_error();
  Keywords keywords;
  if (!keywords.read(given[2])) throw Mistake("a sparse call cannot have these options");
  return sparse_einsum(*expression, items_of(given[1]), keywords);
} catch (const Mistake& mistake) {
  raise_as_einsum_error(mistake);
}

py::object tensordot_equation(Objects given) {
  const auto expression = tensordot_from(PyLong_AsLong(given[0]), PyLong_AsLong(given[1]), given[2]);
  return expression ? py::object(py::str(spell(*expression))) : py::none();
}

// Gives each label's size, or else the operand and the axis at which they first disagree.
std::variant<Sizes, std::tuple<int, int>> bound_sizes(std::vector<Labels> terms, int label_count,
                                                      const std::vector<Sizes>& shapes) {
  std::vector<Operand> operands;
  for (const Sizes& shape : shapes) operands.push_back({{}, shape, {}});
  Sizes sizes;
  std::array<int, 2> clash;
  if (bind_sizes({std::move(terms), 0, label_count}, operands, sizes, &clash)) return sizes;
  return std::tuple(clash[0], clash[1]);
}

py::dict closed_notes() {
  const Notes notes = close_notes();
  return py::dict("has_run"_a = notes.has_run, "kernels"_a = notes.kernels, "misses"_a = notes.misses,
                  "fallback"_a = notes.fallback);
}

template <class Table, class Name>
int position_in(const Table& table, std::string_view name, Name name_of_row, const char* complaint) {
  const auto found = ranges::find(table, name, name_of_row);
  if (found == std::end(table)) throw py::value_error(complaint);
  return found - std::begin(table);
}

cpu::Machine machine_from(const py::dict& processor) {
  cpu::Machine machine = host_machine();
  machine.isa = cpu::Isa(position_in(cpu::kInstructionSets, processor["instruction_set"].cast<std::string>(),
                                     &cpu::InstructionSet::name, "there is no such instruction set"));
  machine.caches = {processor["l1"].cast<int64_t>(), processor["l2"].cast<int64_t>(),
                    processor["l3"].cast<int64_t>()};
  machine.pairs_bfloat16 = false;
  machine.has_vnni = false;
  machine.has_matrix_unit = nullptr;
  return machine;
}

void set_switches(bool aten_on_cpu, const std::optional<std::string>& kernel,
                  const std::optional<std::string>& lower_as, bool aten_leads, bool takes_every_matmul,
                  const std::optional<py::dict>& processor, bool borrows_blas_threads) {
  Switches chosen = {.aten_on_cpu = aten_on_cpu,
                     .aten_leads = aten_leads,
                     .takes_every_matmul = takes_every_matmul,
                     .borrows_blas_threads = borrows_blas_threads};
  if (kernel)
    chosen.forced =
        &cpu::kKernels[position_in(cpu::kKernels, *kernel, &cpu::KernelRow::name, "there is no such kernel")];
  if (lower_as)
    chosen.lower_as =
        Hardware(position_in(kHardwareNames, *lower_as, std::identity(), "there is no such device"));
  if (processor) chosen.processor = machine_from(*processor);
  switches() = chosen;
  clear_caches();
}

void define_calls(py::module_& module) {
  define_fast(module, "try_einsum", fast<fast_einsum, 't', 'd'>);
  define_fast(module, "try_numpy", fast<fast_numpy, 't', 'o', 'o', 'd'>);
  define_fast(module, "try_tensordot", fast<fast_tensordot<spellings::kNumpyTensordot>, 'o', 'o', 'o'>);
  define_fast(module, "try_own_tensordot", fast<fast_tensordot<spellings::kOwnTensordot>, 'o', 'o', 'o'>);
  define_fast(module, "try_pyscf", fast<fast_library<spellings::kPyscfEinsum>, 't', 'd', 'o'>);
  define_fast(module, "try_cotengra", fast<fast_library<spellings::kCotengraEinsum>, 't', 'd', 'o'>);
  define_fast(module, "try_cotengra_tensordot",
              fast<fast_tensordot<spellings::kCotengraTensordot>, 'o', 'o', 'o'>);
  module.def("set_pairs_add_to_zero", [](bool they_do) { pairs_add_to_zero = they_do; });
  define_fast(module, "try_kron", fast<fast_kron, 'o', 'o', 'o'>);
  module.def("hook_products", hook_products);
  module.def("stand_aside", stand_aside);
  module.def("einsum", checked_einsum, "equation"_a, "operands"_a, "keywords"_a);
  module.def("describe",
             [](std::string_view equation, const py::sequence& operands, const py::dict& keywords) {
               return describe(binding(), equation, operands, keywords,
                               {.threads = thread_count(), .spelling = spellings::kOwnOnArrays});
             });
  define_attention(module);
  module.def("prepare", prepare);
  module.def("prepare_sparse", prepare_sparse);
  define_fast(module, "sparse_einsum", fast<fast_sparse, 'o', 't', 'd'>);
  module.def("speed_up_calls",
             [](const py::type& plan) { reinterpret_cast<PyTypeObject*>(plan.ptr())->tp_call = call_plan; });
  module.def("set_tensor_entry", [](const py::capsule& entry) {
    set_tensor_entry(reinterpret_cast<Entry>(entry.get_pointer()));
  });
  module.def("set_planner", set_planner);
}

// The rules that Python needs too.
void define_rules(py::module_& module) {
  define_fast(module, "tensordot_equation", fast<tensordot_equation, 'o', 'o', 'o'>);
  module.def("bind_sizes", bound_sizes);
  module.def("room_for", room_for);
  module.attr("INDEX_OUT_OF_RANGE") = kIndexOutOfRange;
  module.def("symbol", [](int label) { return owned(PyUnicode_FromOrdinal(symbol_of(label))); });
  module.def("promoted", [](std::string_view a, std::string_view b) {
    return name_of(promoted(element_named(a).value(), element_named(b).value()));
  });
  py::dict item_bytes;
  for (std::string_view name : kElementNames) item_bytes[py::str(name)] = bytes_of(*element_named(name));
  module.attr("ITEM_BYTES") = item_bytes;
}

void define_state(py::module_& module) {
  // Another thread may still be calling the old one, so no reference is ever dropped.
  module.def("set_observer", [](py::object function) {
    set_observer(function.is_none() ? nullptr : function.release().ptr());
  });
  module.def("open_notes", open_notes);
  module.def("close_notes", closed_notes);
  module.def("note_fallback", note_fallback);
  module.def("take_float_faults", [] {
    const int raised = platform::float_faults();
    platform::clear_float_faults();
    return raised;
  });
  module.attr("UNDERFLOW") = platform::kUnderflow;
  module.def("count_fallbacks", count_fallbacks);
  module.def("set_switches", set_switches, "aten_on_cpu"_a, "kernel"_a = py::none(),
             "lower_as"_a = py::none(), "aten_leads"_a = false, "takes_every_matmul"_a = false,
             "processor"_a = py::none(), "borrows_blas_threads"_a = true);
  module.def("poison_new_tensors", [](bool on) { poisons_new_memory = on; });
  module.def("set_patch_limit", [](int64_t bytes) { limit_of_patch = bytes; });
  py::class_<Progress>(module, "Progress")
      .def(py::init())
      .def_property_readonly("cycles", [](const Progress& done) { return done.load(); });
  module.def("count_progress_in", count_progress_in);
  module.def("cache_clear", clear_caches);
  module.def("cache_info", [] {
    Caches& all = caches();
    return py::dict("hits"_a = all.hits.load(), "misses"_a = all.misses.load(),
                    "maxsize"_a = all.calls.capacity(), "currsize"_a = all.calls.size());
  });
  module.def("host_threads", host_threads);
  module.def("thread_count", thread_count);
  module.def("has_matrix_unit",
             [] { return host_machine().has_matrix_unit && host_machine().has_matrix_unit(); });
  module.def("machine", [] {
    const cpu::Machine machine = host_machine();
    return py::dict("instruction_set"_a = cpu::kInstructionSets[int(machine.isa)].name,
                    "l1"_a = machine.caches.l1, "l2"_a = machine.caches.l2, "l3"_a = machine.caches.l3);
  });
  py::list kernels;
  for (const cpu::KernelRow& row : cpu::kKernels) kernels.append(row.name);
  module.attr("KERNELS") = kernels;
  module.attr("NO_LIMIT") = kNoLimit;
  module.attr("UNASKED_BYTES") = kUnaskedBytes;
  using namespace cpu::cost::rough;
  module.attr("COSTS") =
      py::dict("matrix_product"_a = kMatrixProduct, "streamed_product"_a = kStreamedProduct,
               "cached_element"_a = kCachedElement, "uncached_element"_a = kUncachedElement,
               "cache_elements"_a = kCacheElements);
  module.attr("SUITS_PROCESSOR") = suits_processor();
}

}  // namespace

PYBIND11_MODULE(_engine, module) {
  if (_import_array() < 0) throw py::error_already_set();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const OutOfMemory& refusal) {
      PyErr_SetString(PyExc_MemoryError, refusal.what());
    }
  });
  define_calls(module);
  define_rules(module);
  define_state(module);
}

}  // namespace arrays
}  // namespace fasteinsum
