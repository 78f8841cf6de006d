#include "engine/attention.h"

#include "cpu/attention_task.h"

namespace fasteinsum {

Sizes sizes_of_attention(const Expression& expression, std::span<const Operand> operands) {
  const auto is_alike = [&](const Operand& operand) { return operand.type == operands[0].type; };
  if (operands.size() < 3 || operands.size() > 4 || !ranges::all_of(operands.first(3), is_alike))
    throw Mistake("attention takes a query, a key and a value of one dtype, and perhaps a bias");
  if (const Element bias = operands.back().type;
      bias != Element::Bool && (is_integer(bias) || is_complex(bias)))
    throw Mistake("the bias of an attention is real floats or bools");
  Sizes sizes;
  if (!bind_sizes(expression, operands, sizes)) throw Mistake("the operands disagree on a size");
  return sizes;
}

AttentionCall::AttentionCall(Attention node, const cpu::Machine& machine) {
  plan_.type = node.type;
  plan_.program.emplace(std::make_unique<cpu::AttentionTask>(std::move(node), machine), Attention::kTensors,
                        true);
  plan_.has_run = true;  // so it counts as no miss
}

bool AttentionCall::run(const Buffer* tensors, const Spelling& spelling, void (*poll)()) const {
  const bool is_finite = run_at({plan_, tensors, {}, nullptr, poll}, {});
  if (is_finite || !spelling.stands_in) note_call(plan_, spelling);
  return is_finite;
}

}  // namespace fasteinsum
