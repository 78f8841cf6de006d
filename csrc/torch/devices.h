// Which device runs the steps of tensors on some hardware.
#pragma once

#include <c10/core/Device.h>

#include "engine/host.h"
#include "torch/triton/launcher.h"

namespace fasteinsum {

Hardware hardware_of(c10::DeviceType type);

bool runs_natively(Hardware hardware);
bool may_use_triton(Hardware hardware);
bool allows_tf32();
bool allows_split_sums(Element type);
aten::DeviceTraits lowering_for(Hardware hardware);
std::unique_ptr<const Device> device_for(const Request& request);

}  // namespace fasteinsum
