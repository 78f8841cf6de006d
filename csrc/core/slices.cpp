#include "core/slices.h"

namespace fasteinsum {

Slices::Slices(SliceGrid grid, std::vector<Tensor> tensors, std::vector<Programs> by_shape,
               Combining combining, Slots slots)
    : grid_(std::move(grid)),
      tensors_(std::move(tensors)),
      by_shape_(std::move(by_shape)),
      combining_(combining),
      slots_(slots) {
  for (const Programs& programs : by_shape_) {
    for (const Program* program : {&programs.slice, &programs.add, &programs.store})
      needs_.cover(program->needs());
  }
  if (combining != Combining::InSlots) return;
  place_of_slots_ = {Place::Intermediate, needs_.intermediates++, slots.type,
                     slots.elements * (slots.slices_of_sum > 1 ? 3 : 1), needs_.arena_bytes};
  needs_.arena_bytes += slot_bytes();
}

void Slices::run(const Buffer* inputs, const Buffer& result, Workspace& workspace, Context context,
                 int64_t begin, int64_t end) const {
  Scaling onto_result;
  if (combining_ == Combining::OntoResult) context.scaling = &onto_result;
  std::vector<Buffer> parts(tensors_.size());
  for (int64_t slice = begin; slice < end && !context.should_stop(); ++slice) {
    std::copy_n(inputs, parts.size() - 1, parts.begin());
    parts.back() = result;
    const int shape = grid_.locate(slice, [&](size_t cut, int64_t start) {
      for (size_t i = 0; i < parts.size(); ++i)
        parts[i] = parts[i].moved_by(start * tensors_[i].strides[cut], tensors_[i].type);
    });
    if (combining_ == Combining::InSlots)
      run_in_slots(slice, by_shape_[shape], parts, workspace, context);
    else
      by_shape_[shape].slice.run(parts.data(), parts.back(), workspace, context);
    onto_result = {.beta = 1, .whole_beta = 1};
  }
}

void Slices::run_in_slots(int64_t slice, const Programs& programs, std::span<const Buffer> parts,
                          Workspace& workspace, const Context& context) const {
  const Buffer slots = workspace.find(place_of_slots_);
  const auto slot = [&](int number) { return slots.moved_by(number * slots_.elements, slots_.type); };
  const int64_t term = slice % slots_.slices_of_sum;
  const Buffer total = slot(term % 2 == 0 ? 0 : 2), pair = slot(term % 2 == 0 ? 1 : 0);
  programs.slice.run(parts.data(), term == 0 ? total : slot(1), workspace, context);
  if (term > 0) programs.add.run(&pair, total, workspace, context);
  if (term == slots_.slices_of_sum - 1) programs.store.run(&total, parts.back(), workspace, context);
}

}  // namespace fasteinsum
