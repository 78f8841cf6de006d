// With three or more operands our path may not be torch's, and a step on one path can leave the range of its
// dtype where no step on the other does.
#pragma once

#include "torch/tensors.h"

namespace fasteinsum {

// Whether torch's path might multiply two integers in a dtype that is narrower than the `result`.
bool torch_may_wrap(at::TensorList operands, Element result);

// Before a call on the CPU, and after it. The second says why torch has to run it again, or is nullptr.
void watch_range();
const char* range_fault(at::TensorList operands, const at::Tensor& result);

}  // namespace fasteinsum
