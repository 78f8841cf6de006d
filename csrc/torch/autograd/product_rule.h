// The derivatives of a dense stage. Each one is another stage.
#pragma once

#include "torch/autograd/node.h"

namespace fasteinsum {

// If it `is_traced`, a compiler has seen our operator, and is to see it in backward too.
at::Tensor record_product(const Expression& expression, at::TensorList operands, const Request& request,
                          const at::Tensor& result, variable_list saved, bool is_traced);

at::Tensor tangent_of(const Expression& expression, at::TensorList operands, const Request& request);

}  // namespace fasteinsum
