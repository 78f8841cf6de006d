#include "device/devices.h"

#include <ATen/Context.h>

#include "cpu/pool.h"
#include "cpu/processor.h"
#include "device/aten/library.h"
#include "device/host.h"

namespace fasteinsum {
namespace {

// Our kernels, except for the steps on which ATen is the faster.
class Host final : public cpu::Processor {
 public:
  using Processor::Processor;

  std::unique_ptr<const Task> compile(const Step& step) const override {
    if (switches().forced || step.semiring != Semiring::Plain ||
        !(switches().aten_leads ? cpu::Census(step).summed > 0 : aten_leads_on(step)))
      return Processor::compile(step);
    return aten::Library(aten::traits_of(c10::kCPU)).compile(step);
  }
};

}  // namespace

Switches& switches() {
  static Switches current;
  return current;
}

bool runs_natively(c10::DeviceType hardware) { return hardware == c10::kCPU && !switches().aten_on_cpu; }

// Which kernel is fastest is a matter of timing, so the same program could get different bits on the next
// run.
bool may_use_triton(c10::DeviceType hardware) {
  return tuning_epoch > 0 && switches().lower_as.value_or(hardware) == c10::kCUDA &&
         !at::globalContext().deterministicAlgorithms();
}

bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

aten::DeviceTraits lowering_for(c10::DeviceType hardware) {
  return aten::traits_of(switches().lower_as.value_or(hardware));
}

std::unique_ptr<const Device> device_for(c10::Device hardware, triton::Gpu::Chooser choose) {
  if (runs_natively(hardware.type())) {
    const cpu::Machine host = host_machine();
    return std::make_unique<Host>(switches().processor.value_or(host).with_threads(host.threads),
                                  switches().forced);
  }
  if (may_use_triton(hardware.type()))
    return std::make_unique<triton::Gpu>(lowering_for(hardware.type()), std::move(choose));
  return std::make_unique<aten::Library>(lowering_for(hardware.type()));
}

int64_t settings_of(c10::Device hardware) {
  if (!may_use_triton(hardware.type())) return hardware.is_cpu() ? host_machine().threads : 0;
  return int64_t(tuning_epoch) << 32 | allows_tf32();
}

std::unique_ptr<const Device> device_for_arrays(int threads) {
  cpu::Machine machine = host_machine().with_threads(threads);
  machine.pool = cpu::run_on_own_threads;
  return std::make_unique<cpu::Processor>(machine, switches().forced);
}

}  // namespace fasteinsum
