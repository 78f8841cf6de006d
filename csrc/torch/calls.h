// Calls on tensors as Python makes them.
#pragma once

#include "torch/entry.h"

namespace fasteinsum {

// Why torch has to run a call on these itself, or nullptr.
const char* python_obstacle(Objects operands);

// None if the call cannot run just as it is asked for.
py::object call_from_python(const Call& call);

// For the patch. None if Python has to look at the call, and NotImplemented if torch.einsum has to run it.
py::object torch_einsum(Objects args);

}  // namespace fasteinsum
