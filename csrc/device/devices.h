// Which device runs the steps of tensors on some hardware.
#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <optional>

#include "core/device.h"
#include "cpu/table.h"
#include "device/triton/launcher.h"

namespace fasteinsum {

// What FASTEINSUM_ENGINE, tests and benchmarks can change.
struct Switches {
  bool aten_on_cpu = false;
  const cpu::KernelRow* forced = nullptr;
  std::optional<c10::DeviceType> lower_as;  // run another device's lowering, guards and all, on the CPU
  std::optional<cpu::Machine> processor;    // to plan for: such plans can be described, but must not run
  bool aten_leads = false;                  // as if ATen were the faster for every matrix product
};

Switches& switches();

// How often tuning has been turned on. Until it has, a GPU gets nothing but ATen.
inline std::atomic<int> tuning_epoch = 0;

bool runs_natively(c10::DeviceType hardware);
bool may_use_triton(c10::DeviceType hardware);
bool allows_tf32();
aten::DeviceTraits lowering_for(c10::DeviceType hardware);
std::unique_ptr<const Device> device_for(c10::Device hardware, triton::Gpu::Chooser choose);
// The settings that its choices depend on.
int64_t settings_of(c10::Device hardware);
// Our kernels whatever the switches say, since only they take negative strides, and on threads of their own.
std::unique_ptr<const Device> device_for_arrays(int threads);

}  // namespace fasteinsum
