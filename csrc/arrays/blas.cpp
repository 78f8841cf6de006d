#include "arrays/blas.h"

#include <shared_mutex>

#include "arrays/numpy.h"
#include "cpu/scratch.h"
#include "engine/host.h"
#include "engine/pages.h"
#include "platform/cores.h"
#include "platform/system.h"
#include "python/signals.h"

namespace fasteinsum::arrays {
namespace {

template <class Function>
Function* find_in_numpy(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (void* found = platform::find_symbol(name, &PyArray_Type)) return reinterpret_cast<Function*>(found);
  }
  return nullptr;
}

using CountThreads = int();

CountThreads* openblas_threads() {
  static CountThreads* const kFound = find_in_numpy<CountThreads>(
      {"scipy_openblas_get_num_threads64_", "openblas_get_num_threads64_", "openblas_get_num_threads"});
  return kFound;
}

CountThreads* mkl_threads() {
  static CountThreads* const kFound = find_in_numpy<CountThreads>({"MKL_Get_Max_Threads"});
  return kFound;
}

// Calls function(first + n * stride) on each of `count` threads, of which the caller is the first.
using RunOnThreads = int(int count, void (*function)(void*), void* first, int stride);

RunOnThreads* openblas_runner() {
  static RunOnThreads* const kFound =
      openblas_threads() ? find_in_numpy<RunOnThreads>({"gotoblas_pthread"}) : nullptr;
  return kFound;
}

// Before a fork, OpenBLAS ends its threads, and would wait for ever if it were handing them work just then.
std::shared_mutex& forks() {
  static std::shared_mutex* mutex = [] {
    // The newest handler runs first. Those that take locks which our work needs must come after this one,
    // and the first use of each pool registers its own.
    release_spare_pages();
    cpu::Scratch::release_all();
    platform::on_fork([] { forks().lock(); }, [] { forks().unlock(); },
                      [] { new (&forks()) std::shared_mutex; });
    return new std::shared_mutex;
  }();
  return *mutex;
}

void run_on_openblas(int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  struct Share {
    void (*work)(int64_t, int64_t, void*);
    void* context;
    int64_t worker;
    std::exception_ptr failure;
  };
  // It would wait for ever for a thread that it does not have.
  if (workers > openblas_threads()()) return platform::run_on_own_threads(workers, work, context);
  std::vector<Share> shares;
  shares.reserve(workers);
  for (int worker = 0; worker < workers; ++worker) shares.push_back({work, context, worker, nullptr});
  const auto perform = [](void* given) {
    Share& share = *static_cast<Share*>(given);
    try {
      share.work(share.worker, share.worker + 1, share.context);
    } catch (...) {
      share.failure = std::current_exception();
    }
  };
  const Uninterrupted since_a_fork_holds_the_gil(true);
  const std::shared_lock without_forks(forks());
  openblas_runner()(workers, perform, shares.data(), sizeof(Share));
  for (const Share& share : shares) {
    if (share.failure) std::rethrow_exception(share.failure);
  }
}

// The inner loops of numpy.matmul, by element type. They call whichever BLAS NumPy has, and need no GIL.
struct Loop {
  PyUFuncGenericFunction function = nullptr;
  void* data = nullptr;
};
Loop matmul_loops[std::size(kElementNames)];

void find_matmul_loops() {
  const py::object matmul = py::module_::import("numpy").attr("matmul");
  if (std::string_view(Py_TYPE(matmul.ptr())->tp_name) != "numpy.ufunc") return;
  const auto* ufunc = reinterpret_cast<PyUFuncObject*>(matmul.ptr());
  for (int loop = 0; loop < ufunc->ntypes; ++loop) {
    const std::optional<Element> type =
        element_of(as_dtype(owned(PyArray_DescrFromType(ufunc->types[3 * loop]))));
    if (type >= Element::F32)
      matmul_loops[int(*type)] = {ufunc->functions[loop], ufunc->data ? ufunc->data[loop] : nullptr};
  }
}

// A step as matrices that BLAS can read where they lie, and loops around them.
class BlasTask final : public Task {
 public:
  explicit BlasTask(const Step& step) : type_(step.element[kResult]) {
    for (Dim dim : step.dims) {
      Dim* const side = dim.is_row()      ? &rows_
                        : dim.is_column() ? &columns_
                        : dim.is_summed() ? &sum_
                                          : nullptr;
      if (side && dim.size > side->size) std::swap(dim, *side);
      if (dim.size > 1) loops_.push_back(dim);
    }
  }

  Stack stack() const { return {type_, double(volume(loops_)), rows_.size, sum_.size, columns_.size}; }
  bool is_valid() const {
    const auto suits = [](const Dim& rows, const Dim& columns, Side side) {
      return suits_blas(rows.size, rows.stride[side], columns.size, columns.stride[side]);
    };
    return sum_.size > 1 && ranges::none_of(loops_, &Dim::is_summed) && suits(rows_, sum_, kLeft) &&
           suits(sum_, columns_, kRight) && suits(rows_, columns_, kResult);
  }

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override {
    const int64_t item = bytes_of(type_), count = volume(loops_);
    const npy_intp sizes[] = {1, rows_.size, sum_.size, columns_.size};
    const npy_intp strides[] = {0,
                                0,
                                0,
                                rows_.stride[kLeft] * item,
                                sum_.stride[kLeft] * item,
                                sum_.stride[kRight] * item,
                                columns_.stride[kRight] * item,
                                rows_.stride[kResult] * item,
                                columns_.stride[kResult] * item};
    const Loop& loop = matmul_loops[int(type_)];
    Odometer matrix(loops_, 0);
    for (int64_t done = 0; done < count && !context.should_stop(); ++done, matrix.advance()) {
      char* starts[] = {operands[kLeft].data + matrix.offset[kLeft] * item,
                        operands[kRight].data + matrix.offset[kRight] * item,
                        result.data + matrix.offset[kResult] * item};
      loop.function(starts, sizes, strides, loop.data);
      if (context.watch) context.watch->advance(cycles / count);
    }
  }
  StepReport report() const override { return {"numpy.matmul"}; }

 private:
  Element type_;
  Dim rows_ = {1, {}}, sum_ = {1, {}}, columns_ = {1, {}};
  std::vector<Dim> loops_;
};

// Nothing unless BLAS can run the step.
std::optional<Stack> stack_for_blas(const Step& step) {
  const Element type = step.element[kResult];
  if (step.unary || step.semiring != Semiring::Plain || step.scaled || !step.repeats.once() ||
      step.conjugated[kLeft] || step.conjugated[kRight] || step.element[kLeft] != type ||
      !matmul_loops[int(type)].function)
    return std::nullopt;
  const BlasTask task(step);
  return task.is_valid() ? std::optional(task.stack()) : std::nullopt;
}

double price_where_leading(const Step& step) {
  const std::optional<Stack> stack = stack_for_blas(step);
  if (!stack) return INFINITY;
  if (switches().aten_leads) return 0;
  return blas_leads(numpys_blas(), *stack) ? price_blas(numpys_blas(), *stack) : INFINITY;
}

// While OpenBLAS's threads spin, ours get half of their cores, and its own get all.
double price_beside_spinning(const Step& step) {
  constexpr double kOurShareOfCores = 0.6;  // measured on two cores of Zen 5
  constexpr double kCyclesOfSpin = 0x1p26, kNegligibleLoss = 0.05;
  constexpr int64_t kLeastSide = 16;  // of a matrix. On thinner ones we lead by more than we can lose.
  const std::optional<Stack> stack = stack_for_blas(step);
  if (!stack || stack->products() / stack->batch < kLeastThreadedProducts) return INFINITY;
  const int64_t side = std::min({stack->m, stack->k, stack->n});
  const double cycles = price_blas(Blas::OpenBlas, *stack);
  const bool outlasts_spin =
      (1 - kOurShareOfCores) * kCyclesOfSpin * thread_count() < kNegligibleLoss * cycles;
  return (side > 1 && side < kLeastSide) || outlasts_spin ? INFINITY : kOurShareOfCores * cycles;
}

std::unique_ptr<const Task> compile_for_blas(const Step& step, double cycles) {
  auto task = std::make_unique<BlasTask>(step);
  task->cycles = cycles;
  return task;
}

}  // namespace

Blas numpys_blas() {
  if (mkl_threads()) return Blas::Mkl;
  const bool is_apples = !openblas_threads() && platform::features().vendor == platform::Vendor::Apple;
  return is_apples ? Blas::Accelerate : Blas::OpenBlas;
}

int thread_count() {
  CountThreads* const count = openblas_threads() ? openblas_threads() : mkl_threads();
  return count ? std::min(host_threads(), count()) : host_threads();
}

bool blas_spins() { return openblas_threads() && openblas_threads()() > 1; }

cpu::Pool threads_of_blas() {
  if (!openblas_runner() || platform::is_throttled() || !switches().borrows_blas_threads) return nullptr;
  forks();  // now, while the GIL keeps forks away
  return run_on_openblas;
}

const cpu::OutsideKernel* blas_as_kernel(bool may_be_spinning) {
  static constexpr cpu::OutsideKernel kLeading = {price_where_leading, compile_for_blas},
                                      kSpinning = {price_beside_spinning, compile_for_blas};
  const bool leads = numpys_blas() != Blas::OpenBlas || switches().aten_leads;
  if (!leads && !may_be_spinning) return nullptr;
  if (!matmul_loops[int(Element::F64)].function) find_matmul_loops();
  return leads ? &kLeading : &kSpinning;
}

}  // namespace fasteinsum::arrays
