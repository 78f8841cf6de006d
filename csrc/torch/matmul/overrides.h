// Batched matrix products as one more spelling of an einsum.
#pragma once

namespace fasteinsum {

// Takes aten::matmul, aten::bmm and aten::baddbmm on the CPU, or gives them back. Their forms with `out=`,
// which our own ATen route calls, stay torch's.
void override_matmul(bool on);

}  // namespace fasteinsum
