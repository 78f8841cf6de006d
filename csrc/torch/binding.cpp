#include "torch/binding.h"

#include <ATen/Parallel.h>

#include "engine/advice.h"
#include "engine/planning.h"
#include "torch/devices.h"
#include "torch/saving.h"
#include "torch/strides.h"

namespace fasteinsum {
namespace {

// Whether a step, or one of its gradients, might need a guard against the device's faults.
bool may_need_guard(const PlanRow& row, const aten::DeviceTraits& traits) {
  const auto [batch, m, n, k] = row.batch_m_n_k;
  if (k == 1) return false;  // torch needs no matrix product for it
  return std::max({m, n, k}) > traits.longest_sum || (row.is_complex && traits.drops_conjugation) ||
         batch * std::max({m * n, m * k, k * n}) > traits.largest_view;
}

// torch keeps its permuted copies for backward, permutes a cotangent once for both gradients, and takes those
// of a broadcast product without bmm. Our steps would each copy anew. So on torch's own path, and where the
// costs are not measured, we keep only one plain matrix product, or what has a kernel of ours or needs a
// guard.
bool torch_may_copy_less(const Plan& plan, std::span<const Operand> operands, Request request) {
  if (operands.size() < 2 || runs_natively(request.hardware)) return false;
  const aten::DeviceTraits traits = lowering_for(request.hardware);
  const auto is_usual = [&](const Operand& operand) { return operand.type == plan.type && !operand.negated; };
  if (traits.is_measured || request.result_order != ResultOrder::Usual || is_integer(plan.type) ||
      plan.expression->label_count > kLetters || !ranges::all_of(operands, is_usual))
    return false;
  request.original_path = plan.path;
  const std::vector<PlanRow> rows = describe_part(tensor_binding(), *plan.expression, operands, request);
  const auto is_ours = [&](const PlanRow& row) {
    return row.kernel.starts_with("triton") || may_need_guard(row, traits);
  };
  if (ranges::any_of(rows, is_ours)) return false;
  const bool is_one_product =
      operands.size() == 2 && rows.size() == 1 && rows[0].launches == 1 && rows[0].batch_m_n_k[3] > 1;
  return !(is_one_product && plan.strides == contiguous_strides(plan.sizes));
}

struct TensorBinding final : PythonBinding {
  Sizes usual_strides(const Plan& plan, std::span<const Operand> operands, const Sizes& sizes,
                      const Request& request) const override {
    return torch_strides(*plan.expression, operands, sizes,
                         plan.original.is_known ? plan.original.path : plan.path, request.mapped);
  }

  void study_original(Plan& plan, std::span<const Operand> operands, const Request& request) const override {
    if (!plan.original.is_known) return;
    plan.original.saves_view =
        torch_saves_views(*plan.expression, operands, plan.path, request.spelling.saving, request.mapped);
    plan.original.is_faster = torch_may_copy_less(plan, operands, request);
  }

  bool runs_natively(Hardware hardware) const override { return fasteinsum::runs_natively(hardware); }
  std::unique_ptr<const Device> device_for(const Request& request) const override {
    return fasteinsum::device_for(request);
  }
  void add_device_settings(Key& key, const Request& request) const override {
    if (may_use_triton(request.hardware))
      key.add(switches().tuning_epoch, allows_tf32(), allows_split_sums(Element::F16),
              allows_split_sums(Element::BF16));
  }
};

}  // namespace

const Binding& tensor_binding() {
  static const TensorBinding kBinding;
  return kBinding;
}

Request request_on(c10::Device device) {
  return {.hardware = hardware_of(device.type()),
          .device_index = device.index(),
          .threads = device.is_cpu() ? at::get_num_threads() : 1};
}

std::shared_ptr<const Expression> parse(std::string_view equation, at::TensorList tensors) {
  int64_t rank = 0;
  for (const at::Tensor& tensor : tensors) rank = std::max(rank, tensor.dim());
  const at::DimVector ones(rank, 1);
  Operands operands;
  for (const at::Tensor& tensor : tensors) operands.push_back({{}, {ones.data(), size_t(tensor.dim())}, {}});
  return parse(tensor_binding(), equation, operands);
}

}  // namespace fasteinsum
