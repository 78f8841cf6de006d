#include "device/devices.h"

#include "cpu/pool.h"
#include "cpu/processor.h"
#include "device/aten/library.h"
#include "device/host.h"

namespace fasteinsum {
namespace {

// Our kernels, except for the steps on which ATen reaches better hardware.
class Host final : public cpu::Processor {
 public:
  using Processor::Processor;

  std::unique_ptr<const Task> compile(const Step& step) const override {
    if (switches().forced ||
        !(switches().matrix_unit ? cpu::Census(step).summed > 0 : has_matrix_unit_for(step)))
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

aten::DeviceTraits lowering_for(c10::DeviceType hardware) {
  return aten::traits_of(switches().lower_as.value_or(hardware));
}

std::unique_ptr<const Device> device_for(c10::Device hardware) {
  if (runs_natively(hardware.type())) return std::make_unique<Host>(host_machine(), switches().forced);
  return std::make_unique<aten::Library>(lowering_for(hardware.type()));
}

std::unique_ptr<const Device> device_for_arrays(int threads) {
  cpu::Machine machine = host_machine().with_threads(threads);
  machine.pool = cpu::run_on_own_threads;
  return std::make_unique<cpu::Processor>(machine, switches().forced);
}

}  // namespace fasteinsum
