#include "torch/binding.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <torch/csrc/stable/c/shim.h>

#include "cpu/processor.h"
#include "engine/advice.h"
#include "engine/host.h"
#include "engine/planning.h"
#include "platform/system.h"
#include "platform/threads.h"
#include "torch/compat/saving.h"
#include "torch/compat/strides.h"
#include "torch/devices/aten.h"
#include "torch/devices/triton.h"

namespace fasteinsum {
namespace {

cpu::Isa torchs_instruction_set() {
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return cpu::Isa::Avx512;
  return capability.starts_with("AVX") ? cpu::Isa::Avx2 : cpu::Isa::Portable;
}

// A process that was forked before we could end its OpenMP threads would wait for them for ever, so
// there we leave them alone for any call that torch would run on one thread.
const bool kMayHaveLostThreads = platform::is_plain_fork();

// at::parallel_for would run on one thread unless we were compiled with torch's own OpenMP.
void run_on_torchs_threads(int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  TORCH_CHECK_WITH(OutOfMemoryError, torch_parallel_for(0, workers, 1, work, context) == AOTI_TORCH_SUCCESS,
                   "einsum: a worker thread ran out of memory");
}

void run_for_tensors(int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  // torch would wake all of its threads, which then have to take turns on the cores.
  if (at::get_num_threads() > host_threads()) return platform::run_on_own_threads(workers, work, context);
  platform::run_unless_stalled(run_on_torchs_threads, workers, work, context);
}

}  // namespace

bool adopt_torchs_settings() { return follow_torch(torchs_instruction_set(), at::get_num_threads); }

cpu::Machine on_torchs_threads(cpu::Machine machine) {
  machine.pool = run_for_tensors;
  if (kMayHaveLostThreads) machine.cycles_per_thread *= 32;
  return machine;
}

void end_idle_threads() {
  constexpr int kSoftPause = 1;
  static const auto pause = reinterpret_cast<int (*)(int)>(platform::find_symbol("omp_pause_resource_all"));
  if (pause && !kMayHaveLostThreads) pause(kSoftPause);
}

namespace {

// In the order of Hardware.
constexpr c10::DeviceType kDeviceTypes[] = {c10::kCPU, c10::kCUDA, c10::kMPS, c10::kXPU};

}  // namespace

Hardware hardware_of(c10::DeviceType type) {
  const auto* found = ranges::find(kDeviceTypes, type);
  TORCH_CHECK_VALUE(found != std::end(kDeviceTypes), "fasteinsum cannot plan for the device ", type);
  return Hardware(found - kDeviceTypes);
}

bool runs_natively(Hardware hardware) { return hardware == Hardware::Cpu && !switches().aten_on_cpu; }

// Which kernel is fastest is a matter of timing, so the same program could get different bits on the next
// run.
bool may_use_triton(Hardware hardware) {
  return switches().tuning_epoch > 0 && switches().lower_as.value_or(hardware) == Hardware::Cuda &&
         !at::globalContext().deterministicAlgorithms();
}

bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

bool allows_split_sums(Element type) {
  const at::Context& context = at::globalContext();
  const auto option =
      type == Element::F16 ? context.allowFP16ReductionCuBLAS() : context.allowBF16ReductionCuBLAS();
  return !is_half(type) || option != at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
}

aten::DeviceTraits lowering_for(Hardware hardware) {
  return aten::traits_of(kDeviceTypes[int(switches().lower_as.value_or(hardware))]);
}

std::unique_ptr<const Device> device_for(const Request& request) {
  if (runs_natively(request.hardware)) {
    cpu::Machine machine = on_torchs_threads(switches().processor.value_or(host_machine()));
    machine.keep_to(request.memory_limit);
    // The rates of torch's BLAS are those of this processor, and not of one that is only planned for.
    const cpu::OutsideKernel* blas = switches().processor ? nullptr : &aten::kOnCpu;
    return std::make_unique<cpu::Processor>(machine.with_threads(request.threads), switches().forced, blas);
  }
  if (!may_use_triton(request.hardware))
    return std::make_unique<aten::Library>(lowering_for(request.hardware));
  const c10::Device device(kDeviceTypes[int(request.hardware)], request.device_index);
  const bool may_tune = !request.is_described;
  return std::make_unique<triton::Gpu>(lowering_for(request.hardware), [=](const Step& step) {
    return triton::choose_recipe(step, device, may_tune);
  });
}

namespace {

// Whether a step, or one of its gradients, might need a guard against the device's faults.
bool may_need_guard(const PlanRow& row, const aten::DeviceTraits& traits) {
  const auto [batch, m, n, k] = row.batch_m_n_k;
  if (k == 1) return false;  // torch needs no matrix product for it
  return std::max({m, n, k}) > traits.longest_sum || (row.is_complex && traits.drops_conjugation) ||
         batch * std::max({m * n, m * k, k * n}) > traits.largest_view;
}

// torch keeps its permuted copies for backward, permutes a cotangent once for both gradients, and takes those
// of a broadcast product without bmm. Our steps would each copy anew. So on torch's own path, and where the
// costs are not measured, we keep only one plain matrix product, or what has a kernel of ours or needs a
// guard.
bool torch_may_copy_less(const Plan& plan, std::span<const Operand> operands, Request request) {
  if (operands.size() < 2 || runs_natively(request.hardware)) return false;
  const aten::DeviceTraits traits = lowering_for(request.hardware);
  const auto is_usual = [&](const Operand& operand) { return operand.type == plan.type && !operand.negated; };
  if (traits.is_measured || request.result_order != ResultOrder::Usual || is_integer(plan.type) ||
      plan.expression->label_count > kLetters || !ranges::all_of(operands, is_usual))
    return false;
  request.original_path = plan.path;
  const std::vector<PlanRow> rows = describe_part(tensor_binding(), *plan.expression, operands, request);
  const auto is_ours = [&](const PlanRow& row) {
    return row.kernel.starts_with("triton") || may_need_guard(row, traits);
  };
  if (ranges::any_of(rows, is_ours)) return false;
  const bool is_one_product =
      operands.size() == 2 && rows.size() == 1 && rows[0].launches == 1 && rows[0].batch_m_n_k[3] > 1;
  return !(is_one_product && plan.strides == contiguous_strides(plan.sizes));
}

// Whether torch would make one call of gemm, with a sum of one term.
bool is_one_outer_product(const Expression& expression, std::span<const Operand> operands) {
  if (operands.size() != 2 || operands[0].type < Element::F32) return false;
  const std::vector<Labels> labels = labels_along(expression, operands, {});
  const auto is_own = [&](int label) {
    return label < expression.rank && !ranges::count(labels[kRight], label);
  };
  const auto is_kept = [&](int label) { return label < expression.rank; };
  return !labels[kLeft].empty() && !labels[kRight].empty() && ranges::all_of(labels[kLeft], is_own) &&
         ranges::all_of(labels[kRight], is_kept);
}

struct TensorBinding final : PythonBinding {
  std::shared_ptr<void> as_in_python() const override {
    return std::make_shared<c10::impl::ForceDispatchKeyGuard>(keys_above_autograd());
  }

  // MKL stores an outer product as it is.
  bool adds_to_zero(const Expression& expression, std::span<const Operand> operands,
                    const Spelling& spelling) const override {
    return spelling.adds_to_zero &&
           !(aten::torchs_blas() == Blas::Mkl && is_one_outer_product(expression, operands));
  }

  Sizes usual_strides(const Plan& plan, std::span<const Operand> operands, const Sizes& sizes,
                      const Request& request) const override {
    return torch_strides(*plan.expression, operands, sizes,
                         plan.original.is_known ? plan.original.path : plan.path, request.mapped);
  }

  void study_original(Plan& plan, std::span<const Operand> operands, const Request& request) const override {
    if (!plan.original.is_known) return;
    plan.original.saves_view =
        torch_saves_views(*plan.expression, operands, plan.path, request.spelling.saving, request.mapped);
    plan.original.is_faster = torch_may_copy_less(plan, operands, request);
  }

  bool runs_natively(Hardware hardware) const override { return fasteinsum::runs_natively(hardware); }
  std::unique_ptr<const Device> device_for(const Request& request) const override {
    return fasteinsum::device_for(request);
  }
  void add_device_settings(Key& key, const Request& request) const override {
    if (may_use_triton(request.hardware))
      key.add(switches().tuning_epoch, allows_tf32(), allows_split_sums(Element::F16),
              allows_split_sums(Element::BF16));
  }
};

}  // namespace

const Binding& tensor_binding() {
  static const TensorBinding kBinding;
  return kBinding;
}

Request request_on(c10::Device device) {
  return {.hardware = hardware_of(device.type()),
          .device_index = device.index(),
          .threads = device.is_cpu() ? host_threads() : 1};
}

std::shared_ptr<const Expression> parse(std::string_view equation, at::TensorList tensors) {
  int64_t rank = 0;
  for (const at::Tensor& tensor : tensors) rank = std::max(rank, tensor.dim());
  const at::DimVector ones(rank, 1);
  Operands operands;
  for (const at::Tensor& tensor : tensors) operands.push_back({{}, {ones.data(), size_t(tensor.dim())}, {}});
  return parse(tensor_binding(), equation, operands);
}

}  // namespace fasteinsum
