// What is kept of an operand for backward.
//
// torch's einsum saves a view of an operand if its matrix product can read that, and otherwise a copy.
// Programs lean on this without knowing: they change the operand in place before backward, or rebind its
// `.data`.
#pragma once

#include "core/plan.h"
#include "engine/request.h"
#include "torch/tensors.h"

namespace fasteinsum {

enum class Saving : uint8_t {
  AsItIs,  // nobody else has the tensor
  View,    // a change in place makes backward raise, as in torch
  Copy,
};

// For each operand, whether torch would save a view of it on this path: its step reads it in place, and the
// step's other operand learns. The result's first `mapped` axes are vmap's.
std::vector<bool> torch_saves_views(const Expression& expression, std::span<const Operand> operands,
                                    PathSpan path, Spelling::Saving rules, int mapped);

// Whether matmul can view one operand's batch axes as one, once they have been broadcast against the other's.
bool matmul_joins_batch(std::span<const Operand> operands, Side side);

// A view of each operand that torch would save a view of, and a copy of every other. Under autocast, torch's
// products read copies of the `lowered` type.
void choose_saving(const OriginalSteps& original, at::TensorList operands,
                   std::optional<at::ScalarType> lowered, InlineVector<Saving, 12>& saving);

// The tensor to save. It has the operand's place in the graph, so that higher derivatives reach that.
at::Tensor keep(const at::Tensor& operand, Saving saving);

}  // namespace fasteinsum
