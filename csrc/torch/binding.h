// What planning needs to know about tensors: torch's threads, its devices, and its ways.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>

#include "cpu/machine.h"
#include "engine/host.h"
#include "python/planner.h"
#include "torch/devices/triton.h"

namespace fasteinsum {

// torch's threads and instruction set.
// Makes the engine use them. False if this build has no kernels for that set.
bool adopt_torchs_settings();

cpu::Machine on_torchs_threads(cpu::Machine machine);

// For just before a fork. GNU OpenMP waits for ever in a child whose parent had started its threads, and we
// start them for far smaller calls than torch does. Afterwards both processes start new ones on demand.
void end_idle_threads();

// Which device runs the steps of tensors on some hardware.
Hardware hardware_of(c10::DeviceType type);

bool runs_natively(Hardware hardware);
bool may_use_triton(Hardware hardware);
bool allows_tf32();
bool allows_split_sums(Element type);
aten::DeviceTraits lowering_for(Hardware hardware);
std::unique_ptr<const Device> device_for(const Request& request);

// What planning needs to know about tensors.
const Binding& tensor_binding();

// With the hardware and the thread count filled in.
Request request_on(c10::Device device);

// Only the operands' ranks matter, so their sizes may be symbolic.
std::shared_ptr<const Expression> parse(std::string_view equation, at::TensorList operands);

}  // namespace fasteinsum
