#include "core/slices.h"

#include <numeric>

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

}  // namespace

Program::Slices::Slices(Program& owner, const Contraction& whole, std::span<const Cut> cuts,
                        const Device& device, std::vector<PlanRow>* rows) {
  list_loops(whole, cuts);
  // A library writes only to a dense result.
  uses_slots_ = slices_of_sum_ > 1 || !device.is_addressed();
  for (const Operand& operand : whole.operands) types_.push_back(operand.type);
  types_.push_back(whole.options.result);
  slots_.type = is_half(whole.options.result) && slices_of_sum_ > 1 ? Element::F32 : whole.options.result;
  for (int label = 0; label < whole.expression.rank; ++label) {
    const auto cut = ranges::find(cuts, label, &Cut::label);
    slot_elements_ *= cut == cuts.end() ? whole.sizes[label] : cut->extent;
  }
  if (slot_elements_ > kSlotAlignment) slot_elements_ = round_up(slot_elements_, kSlotAlignment);

  int shape_count = 1;
  for (const Loop& loop : loops_) shape_count += loop.shape_bit;
  for (int shape = 0; shape < shape_count; ++shape)
    shapes_.push_back(compile(whole, shape, device, shape == 0 ? rows : nullptr));
  account(owner, whole.sizes, rows);
}

void Program::Slices::list_loops(const Contraction& whole, std::span<const Cut> given) {
  constexpr int kMostShapes = 1 << 12;
  std::vector<Cut> cuts(given.begin(), given.end());
  ranges::sort(cuts, std::greater(), &Cut::label);
  for (int next_bit = 1; const Cut& cut : cuts) {
    const int64_t size = whole.sizes[cut.label], rest = size % cut.extent;
    Loop& loop = loops_.emplace_back(Loop{cut, ceil_div(size, cut.extent), rest, rest ? next_bit : 0});
    if ((next_bit += loop.shape_bit) > kMostShapes)
      throw Mistake("too many labels are cut into unequal slices");
    for (size_t i = 0; i < whole.operands.size(); ++i) {
      int64_t& stride = loop.strides.emplace_back();
      for (size_t axis = 0; int label : whole.expression.terms[i]) {
        if (label == cut.label && whole.operands[i].sizes[axis] > 1)
          stride += whole.operands[i].strides[axis] * cut.extent;
        ++axis;
      }
    }
    const bool is_summed = cut.label >= whole.expression.rank;
    loop.strides.push_back(is_summed ? 0 : whole.result_strides[cut.label] * cut.extent);
    if (double(count_) * loop.count > 0x1p58) throw Mistake("there would be more than 2^58 slices");
    count_ *= loop.count;
    slices_of_sum_ *= is_summed ? loop.count : 1;
  }
}

auto Program::Slices::compile(const Contraction& whole, int shape, const Device& device,
                              std::vector<PlanRow>* rows) const -> Shape {
  Sizes sizes = whole.sizes;
  for (const Loop& loop : loops_)
    sizes[loop.cut.label] = shape & loop.shape_bit ? loop.last_extent : loop.cut.extent;
  std::vector<Operand> operands(whole.operands.begin(), whole.operands.end());
  std::vector<Sizes> operand_sizes(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    for (size_t axis = 0; int label : whole.expression.terms[i])
      operand_sizes[i].push_back(std::min(operands[i].sizes[axis++], sizes[label]));
    operands[i].sizes = operand_sizes[i];
    operands[i].twin = -1;  // their slices may start apart
  }
  Contraction slice = {whole.expression, operands, sizes, whole.path, whole.options, whole.result_strides};
  if (!uses_slots_) return {compiled(slice, device, rows), {}, {}};

  const int rank = whole.expression.rank;
  Sizes slot_sizes(sizes.begin(), sizes.begin() + rank), slot_strides = contiguous_strides(slot_sizes);
  const Sizes dense = slot_strides;
  slice.options.result = slots_.type;
  slice.options.working = promoted(whole.options.working, slots_.type);
  slice.options.scaled = false;
  slice.result_strides = dense;
  Shape programs = {compiled(slice, device, rows), {}, {}};

  TreeOptions options = {whole.options.result, slots_.type, Semiring::Plain, whole.options.scaled};
  programs.store =
      unary_step({{slots_.type}, slot_sizes, slot_strides}, rank, options, whole.result_strides, device);
  if (slices_of_sum_ == 1) return programs;
  slot_sizes.push_back(2);
  slot_strides.push_back(slot_elements_);
  options = {slots_.type, slots_.type, whole.options.semiring, false, whole.options.checks_range};
  programs.add = unary_step({{slots_.type}, slot_sizes, slot_strides}, rank, options, dense, device);
  return programs;
}

void Program::Slices::account(Program& owner, const Sizes& sizes, std::vector<PlanRow>* rows) {
  for (const Shape& shape : shapes_) {
    for (const Program* program : {&shape.slice, &shape.add, &shape.store}) {
      owner.intermediates_ = std::max(owner.intermediates_, program->intermediates_);
      owner.arena_bytes_ = std::max(owner.arena_bytes_, program->arena_bytes_);
      owner.of_tasks_ = {std::max(owner.of_tasks_.intermediates, program->of_tasks_.intermediates),
                         std::max(owner.of_tasks_.scratch, program->of_tasks_.scratch)};
    }
  }
  const int64_t elements = !uses_slots_ ? 0 : slot_elements_ * (slices_of_sum_ > 1 ? 3 : 1);
  slots_ = {Place::Intermediate, owner.intermediates_++, slots_.type, elements, owner.arena_bytes_};
  owner.arena_bytes_ += elements * bytes_of(slots_.type);

  double work = 1;  // in whole slices
  for (const Loop& loop : loops_) work *= double(sizes[loop.cut.label]) / loop.cut.extent;
  const Shape& first = shapes_[0];
  owner.cycles_ = work * (first.slice.cycles() + first.add.cycles() + first.store.cycles() / slices_of_sum_);
  if (!rows) return;
  for (PlanRow& row : *rows) {
    row.repeat(count_, work);
    row.live_bytes += elements * bytes_of(slots_.type);
  }
}

void Program::Slices::run(const Buffer* inputs, const Buffer& result, Workspace& workspace,
                          const Context& context) const {
  const Buffer slots = uses_slots_ ? workspace.find(slots_) : Buffer();
  const auto slot = [&](int number) { return slots.moved_by(number * slot_elements_, slots_.type); };
  std::vector<Buffer> parts(types_.size());
  for (int64_t slice = 0; slice < count_ && !context.should_stop(); ++slice) {
    std::copy_n(inputs, parts.size() - 1, parts.begin());
    parts.back() = result;
    int shape = 0;
    for (int64_t rest = slice; const Loop& loop : loops_) {
      const int64_t index = rest % loop.count;
      rest /= loop.count;
      if (index == loop.count - 1) shape |= loop.shape_bit;
      for (size_t i = 0; i < parts.size(); ++i)
        parts[i] = parts[i].moved_by(index * loop.strides[i], types_[i]);
    }
    const Shape& programs = shapes_[shape];
    if (!uses_slots_) {
      programs.slice.run(parts.data(), parts.back(), workspace, context);
      continue;
    }
    const int64_t term = slice % slices_of_sum_;
    const Buffer total = slot(term % 2 == 0 ? 0 : 2), pair = slot(term % 2 == 0 ? 1 : 0);
    programs.slice.run(parts.data(), term == 0 ? total : slot(1), workspace, context);
    if (term > 0) programs.add.run(&pair, total, workspace, context);
    if (term == slices_of_sum_ - 1) programs.store.run(&total, parts.back(), workspace, context);
  }
}

}  // namespace fasteinsum
