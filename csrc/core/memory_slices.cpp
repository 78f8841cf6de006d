#include "core/memory_slices.h"

#include <numeric>

#include "core/slices.h"

namespace fasteinsum {
namespace {

constexpr int64_t kSlotAlignment = 64;  // in elements

Program compiled(const Contraction& contraction, const Device& device, std::vector<PlanRow>* rows = nullptr) {
  Tree tree = contraction.grow();
  device.arrange(tree);
  return Program(tree, device, rows);
}

// The step that reads a tensor with the result's labels, and sums it over one more label if it has that.
Program unary_step(const Operand& operand, int rank, TreeOptions options, std::span<const int64_t> strides,
                   const Device& device) {
  Labels term(operand.sizes.size());
  std::iota(term.begin(), term.end(), 0);
  const Sizes sizes(operand.sizes.begin(), operand.sizes.end());
  return compiled({{{term}, rank, int(term.size())}, {&operand, 1}, sizes, {}, options, strides}, device);
}

std::vector<Slices::Tensor> tensors_of(const Contraction& whole, const std::vector<Cut>& cuts) {
  std::vector<Slices::Tensor> tensors;
  for (size_t i = 0; const Operand& operand : whole.operands) {
    const Labels& term = whole.expression.terms[i++];
    Sizes strides(cuts.size());
    for (size_t axis = 0; axis < term.size(); ++axis) {
      const size_t cut = ranges::find(cuts, term[axis], &Cut::label) - cuts.begin();
      if (cut < cuts.size() && operand.sizes[axis] > 1) strides[cut] += operand.strides[axis];
    }
    tensors.push_back({operand.type, std::move(strides)});
  }
  Sizes of_result;
  for (const Cut& cut : cuts)
    of_result.push_back(cut.label < whole.expression.rank ? whole.result_strides[cut.label] : 0);
  tensors.push_back({whole.options.result, std::move(of_result)});
  return tensors;
}

Slices::Slots slots_for(const Contraction& whole, const SliceGrid& grid) {
  Slices::Slots slots = {whole.options.result, 1, 1};
  for (size_t cut = 0; cut < grid.cuts().size(); ++cut) {
    if (grid.cuts()[cut].label >= whole.expression.rank) slots.slices_of_sum *= grid.count_along(cut);
  }
  if (is_half(slots.type) && slots.slices_of_sum > 1) slots.type = Element::F32;
  const Sizes sizes = grid.sizes_in(0);
  for (int label = 0; label < whole.expression.rank; ++label) slots.elements *= sizes[label];
  if (slots.elements > kSlotAlignment) slots.elements = round_up(slots.elements, kSlotAlignment);
  return slots;
}

// For slices of these sizes. Without `slots`, each writes its own part of the result.
Slices::Programs programs_for(const Contraction& whole, const Sizes& sizes, const Slices::Slots* slots,
                              const Device& device, std::vector<PlanRow>* rows) {
  std::vector<Operand> operands(whole.operands.begin(), whole.operands.end());
  std::vector<Sizes> operand_sizes(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    for (size_t axis = 0; int label : whole.expression.terms[i])
      operand_sizes[i].push_back(std::min(operands[i].sizes[axis++], sizes[label]));
    operands[i].sizes = operand_sizes[i];
    operands[i].twin = -1;  // their slices may start apart
  }
  Contraction slice = {whole.expression, operands, sizes, whole.path, whole.options, whole.result_strides};
  if (!slots) return {compiled(slice, device, rows)};

  const int rank = whole.expression.rank;
  Sizes slot_sizes(sizes.begin(), sizes.begin() + rank), slot_strides = contiguous_strides(slot_sizes);
  const Sizes dense = slot_strides;
  slice.options.result = slots->type;
  slice.options.working = promoted(whole.options.working, slots->type);
  slice.options.scaled = false;
  slice.result_strides = dense;
  Slices::Programs programs = {compiled(slice, device, rows)};

  TreeOptions options = {whole.options.result, slots->type, Semiring::Plain, whole.options.scaled};
  programs.store =
      unary_step({{slots->type}, slot_sizes, slot_strides}, rank, options, whole.result_strides, device);
  if (slots->slices_of_sum == 1) return programs;
  slot_sizes.push_back(2);
  slot_strides.push_back(slots->elements);
  options = {slots->type, slots->type, whole.options.semiring, false, whole.options.checks_range};
  programs.add = unary_step({{slots->type}, slot_sizes, slot_strides}, rank, options, dense, device);
  return programs;
}

}  // namespace

Program program_in_slices(const Contraction& whole, std::span<const Cut> cuts, const Device& device,
                          std::vector<PlanRow>* rows) {
  const SliceGrid grid(with_sums_first(cuts), whole.sizes);
  const Slices::Slots slots = slots_for(whole, grid);
  // A library writes only to a dense result.
  const bool uses_slots = slots.slices_of_sum > 1 || !device.is_addressed();
  std::vector<Slices::Programs> by_shape;
  for (int shape = 0; shape < grid.shapes(); ++shape)
    by_shape.push_back(programs_for(whole, grid.sizes_in(shape), uses_slots ? &slots : nullptr, device,
                                    shape == 0 ? rows : nullptr));
  auto slices =
      std::make_unique<const Slices>(grid, tensors_of(whole, grid.cuts()), std::move(by_shape),
                                     uses_slots ? Combining::InSlots : Combining::SideBySide, slots);
  for (PlanRow& row : rows ? std::span(*rows) : std::span<PlanRow>()) {
    row.repeat(grid.count(), grid.whole_slices());
    row.live_bytes += slices->slot_bytes();
  }
  const auto& [slice, add, store] = slices->programs(0);
  const double cycles =
      grid.whole_slices() * (slice.cycles() + add.cycles() + store.cycles() / slots.slices_of_sum);
  return Program(std::move(slices), cycles);
}

}  // namespace fasteinsum
