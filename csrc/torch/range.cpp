#include "torch/range.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/view_as_real.h>

#include "cpu/float_state.h"
#include "torch/aten/on_cpu.h"

namespace fasteinsum {
namespace {

// An underflow loses less than the least subnormal number. Times this, that is still no normal one.
constexpr double kHarmlessGain = 0x1p23;

double largest_part(at::Tensor operand) {
  operand = operand.is_conj() ? operand.conj() : operand;
  if (operand.is_complex()) operand = at::view_as_real(operand);
  const auto [least, most] = at::aminmax(operand);
  return std::max(-least.item<double>(), most.item<double>());
}

// Small probabilities underflow all the time, and harmlessly, unless a large factor comes after them.
bool may_undo_underflow(at::TensorList operands) {
  if (is_transformed(operands)) return true;  // which hides their values
  double gain = 1;
  for (const at::Tensor& operand : operands) gain *= std::max(1.0, largest_part(operand.detach()));
  return gain > kHarmlessGain;
}

}  // namespace

bool torch_may_wrap(at::TensorList operands, Element result) {
  const auto is_narrow = [&](const at::Tensor& operand) {
    const Element type = *element_of(operand.scalar_type());
    return type != Element::Bool && type < Element::I64 && type != result;
  };
  return operands.size() > 2 && std::count_if(operands.begin(), operands.end(), is_narrow) >= 2;
}

void watch_range() {
  cpu::clear_float_faults();
  aten::has_run_on_cpu();
}

const char* range_fault(at::TensorList operands, const at::Tensor& result) {
  const int faults = cpu::float_faults();
  if (faults & FE_OVERFLOW) return "an overflow";
  // The flags of the threads of a BLAS stay there, so only the result can tell.
  if (aten::has_run_on_cpu() && !is_transformed({result}) && !result.detach().sum().isfinite().item<bool>())
    return "an overflow";
  // float16 has so little range that ordinary numbers underflow on every path, torch's included.
  const bool has_underflowed = (faults & FE_UNDERFLOW) && result.scalar_type() != at::kHalf;
  return has_underflowed && may_undo_underflow(operands) ? "an underflow" : nullptr;
}

}  // namespace fasteinsum
