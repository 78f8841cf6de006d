// What planning needs to know about tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include "python/planner.h"

namespace fasteinsum {

const Binding& tensor_binding();

// With the hardware and the thread count filled in.
Request request_on(c10::Device device);

// Only the operands' ranks matter, so their sizes may be symbolic.
std::shared_ptr<const Expression> parse(std::string_view equation, at::TensorList operands);

}  // namespace fasteinsum
