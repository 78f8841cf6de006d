// Takes aten::einsum and aten::tensordot in torch's dispatcher, which is how TorchScript, exported programs
// and torch.tensordot reach the engine.
#pragma once

namespace fasteinsum {

void override_aten(bool on);

}  // namespace fasteinsum
