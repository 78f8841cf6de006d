#include "torch/devices.h"

#include <ATen/Context.h>

#include "cpu/processor.h"
#include "torch/aten/on_cpu.h"
#include "torch/host.h"
#include "torch/triton/tuning.h"

namespace fasteinsum {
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
    const cpu::Machine machine = on_torchs_threads(switches().processor.value_or(host_machine()));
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

}  // namespace fasteinsum
