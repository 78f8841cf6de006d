#include "cpu/pass_task.h"

#include "cpu/groups.h"
#include "cpu/kernels/indexed/plan.h"
#include "cpu/task.h"
#include "platform/float_state.h"

namespace fasteinsum::cpu {

PassTask::PassTask(Pass& pass, const Machine& machine) : machine_(machine) {
  const Pattern& pattern = pass.pattern;
  for (const Layout& factor : pass.factors) {
    for (int label : factor.term) {
      if (!pattern.has(label) && !ranges::count(dense_, label) && pass.sizes[label] != 1)
        dense_.push_back(label);
    }
  }
  if (pass.gradients.empty()) matrices_ = find_matrices(pass);
  inner_ = matrices_ ? -1 : choose_inner_label(pass);
  if (pass.result.strides.empty()) pass.result.strides = pass.dense_strides(pass.result.term, inner_);
  for (Layout& gradient : pass.gradients) gradient.strides = pass.dense_strides(gradient.term, inner_);
  pass_ = pass;
  for (int axis = 0; axis < pattern.leading; ++axis) {
    const auto needs_it = [&](const Layout& layout) {
      return !stride_of_entries(layout) && (axis == 0 || layout.stride_of(pattern.labels[axis]) != 0);
    };
    const bool result_needs_it =
        pass.gradients.empty() ? needs_it(pass.result) : ranges::any_of(pass.gradients, needs_it);
    if (ranges::any_of(pass.factors, needs_it) || result_needs_it) counted_.push_back(axis);
  }
  IndexedStep step = step_with(pattern.count_entries(pass.sizes.data()));
  if (pass.gradients.empty()) {
    cycles = matrices_ ? price_groups(step, machine) : price_indexed(step, machine);
    return;
  }
  for (size_t factor = 0; factor < step.factors.size(); ++factor) {
    if (const std::optional<Layout> laid = layout_of_copy(factor, step.entries))
      step.factors[factor] = indexed(*laid);
  }
  cycles = price_gradients(step, gradients_with(step.entries), machine);
}

// One that fills a vector, and of those the one that is contiguous already in most factors.
int PassTask::choose_inner_label(const Pass& pass) const {
  const int64_t lanes = machine_.geometry().lanes(pass.result.type);
  double best = 0;
  int inner = -1;
  for (int label : dense_) {
    double holders = 0, contiguous = 0;
    for (const Layout& factor : pass.factors) {
      holders += ranges::count(factor.term, label) > 0;
      contiguous += factor.stride_of(label) == 1;
    }
    const double score = std::min(pass.sizes[label], lanes) * (1 + contiguous / holders);
    if (score > best) inner = label;
    best = std::max(best, score);
  }
  return inner;
}

std::optional<int64_t> PassTask::stride_of_entries(const Layout& layout) const {
  const Pattern& pattern = pass_.pattern;
  if (pattern.leading == 0) return layout.stride_of(pattern.entry);
  std::optional<int64_t> least;
  for (int64_t axis = pattern.leading - 1, inside = 1; axis >= 0;
       inside *= pass_.sizes[pattern.labels[axis--]]) {
    if (pass_.sizes[pattern.labels[axis]] <= 1) continue;
    const int64_t stride = layout.stride_of(pattern.labels[axis]);
    if (!least) least = stride;
    if (stride != *least * inside) return std::nullopt;
  }
  return least.value_or(0);
}

IndexedTensor PassTask::indexed(const Layout& layout) const {
  const Pattern& pattern = pass_.pattern;
  const std::optional<int64_t> along_entries = stride_of_entries(layout);
  IndexedTensor tensor = {nullptr, along_entries.value_or(0), {}, {}};
  for (int axis : counted_)
    tensor.along_coordinates.push_back(along_entries ? 0 : layout.stride_of(pattern.labels[axis]));
  for (int label : std::span(pattern.labels).subspan(pattern.leading))
    tensor.along_coordinates.push_back(layout.stride_of(label));
  for (int label : dense_) tensor.along_dense.push_back(layout.stride_of(label));
  return tensor;
}

int64_t PassTask::size_of(int label, int64_t entries) const {
  return label == pass_.pattern.entry && pass_.pattern.leading == 0 ? entries : pass_.sizes[label];
}

int64_t PassTask::elements_of(const Labels& term, int64_t entries) const {
  int64_t elements = 1;
  for (int label : term) elements *= size_of(label, entries);
  return elements;
}

// Here and in step_with, the data pointers are left null.
std::vector<IndexedGradient> PassTask::gradients_with(int64_t entries) const {
  std::vector<IndexedGradient> gradients;
  for (const Layout& layout : pass_.gradients)
    gradients.push_back({indexed(layout), elements_of(layout.term, entries)});
  return gradients;
}

IndexedStep PassTask::step_with(int64_t entries) const {
  const Pattern& pattern = pass_.pattern;
  IndexedStep step = {pass_.result.type,
                      pass_.semiring,
                      entries,
                      {},
                      pattern.is_compressed || !counted_.empty(),
                      {},
                      {},
                      indexed(pass_.result),
                      elements_of(pass_.result.term, entries),
                      pass_.may_copy};
  const auto leading_size = [&](int axis) { return pass_.sizes[pattern.labels[axis]]; };
  for (int axis : counted_) {
    int64_t inside = 1;
    for (int inner = axis + 1; inner < pattern.leading; ++inner) inside *= leading_size(inner);
    step.coordinates.push_back({nullptr, inside, true, leading_size(axis), true});
  }
  int innermost = std::max(pattern.leading - 1, 0);  // of an array's axes that have a stride
  while (innermost > 0 && leading_size(innermost) == 1) --innermost;
  for (size_t axis = pattern.leading; const Layout& array : pass_.indices)
    step.coordinates.push_back(
        {nullptr, array.strides[innermost], array.type == Element::I64, pattern.sizes[axis++]});
  for (int label : dense_) step.dense_sizes.push_back(pass_.sizes[label]);
  for (const Layout& factor : pass_.factors) step.factors.push_back(indexed(factor));
  for (const Layout& factor : pass_.factors) {
    if (is_half(factor.type)) step.table_type = factor.type;
  }
  return step;
}

std::optional<int> PassTask::table_as_it_lies() const {
  if (matrices_) return std::nullopt;
  return find_table(step_with(pass_.pattern.count_entries(pass_.sizes.data())), machine_);
}

// It has the inner label last. There is none unless the entries will mostly read the factor anyway.
std::optional<Layout> PassTask::layout_of_copy(size_t factor, int64_t entries) const {
  constexpr double kMostRowsForEntry = 4;
  const auto& [term, strides, type] = pass_.factors[factor];
  const int64_t along_inner = pass_.factors[factor].stride_of(inner_);
  if (!pass_.may_copy || along_inner == 0 || along_inner == 1 || ranges::count(strides, 0) ||
      has_repeats(term))
    return std::nullopt;
  const Layout laid = {term, pass_.dense_strides(term, inner_), type};
  if (stride_of_entries(pass_.factors[factor]) && !stride_of_entries(laid))
    return std::nullopt;  // it would need coordinates
  double rows = 1;
  for (int label : term) rows *= ranges::count(dense_, label) ? 1 : size_of(label, entries);
  return rows > kMostRowsForEntry * entries ? std::nullopt : std::optional(laid);
}

std::unique_ptr<char[]> PassTask::copy_if_it_gains(size_t factor, IndexedStep& step) const {
  // A sweep for gradients counts on the copies that it was planned with.
  const std::optional<Layout> laid = layout_of_copy(
      factor, pass_.gradients.empty() ? step.entries : pass_.pattern.count_entries(pass_.sizes.data()));
  const auto& [term, strides, type] = pass_.factors[factor];
  if (!laid || elements_of(term, step.entries) == 0) return nullptr;
  Dims dims;
  for (size_t axis = 0; axis < term.size(); ++axis) {
    if (const int64_t size = size_of(term[axis], step.entries); size > 1)
      dims.push_back({size, {strides[axis], 0, laid->strides[axis]}});
  }
  std::unique_ptr<char[]> copy(new char[elements_of(term, step.entries) * bytes_of(type)]);
  run_unary(dims, type, type, step.factors[factor].data, copy.get(), machine_);
  step.factors[factor] = indexed(*laid);
  step.factors[factor].data = copy.get();
  return copy;
}

void PassTask::run(const Buffer* operands, const Buffer& result, const Context& context) const {
  IndexedStep step = step_with(pass_.pattern.count_entries(context.sizes));
  for (IndexedTensor& factor : step.factors) factor.data = operands++->data;
  for (Coordinates& array : std::span(step.coordinates).subspan(counted_.size()))
    array.data = operands++->data;
  step.result.data = result.data;
  std::vector<IndexedGradient> gradients = gradients_with(step.entries);
  for (IndexedGradient& gradient : gradients)
    gradient.tensor.data = &gradient == &gradients.back() ? result.data : operands++->data;
  std::vector<std::unique_ptr<char[]>> copies;
  for (size_t factor = 0; factor < step.factors.size(); ++factor) {
    if (auto copy = copy_if_it_gains(factor, step)) copies.push_back(std::move(copy));
  }
  // A pass may read little of its factors, so its check goes by the processor's flags, and scans nothing.
  const int earlier_faults = platform::float_faults();
  if (pass_.is_checked) platform::clear_float_faults();
  if (!(matrices_            ? run_groups(step, *matrices_, pass_.factors[0].type, machine_, context.watch)
        : !gradients.empty() ? run_gradients(step, gradients, machine_, context.watch)
                             : run_indexed(step, machine_, context.watch)))
    throw Mistake(kIndexOutOfRange);
  if (!pass_.is_checked) return;
  if (platform::float_faults() & platform::kOverflow) context.findings->overflow = true;
  if (platform::float_faults() & platform::kUnderflow) context.findings->underflow = true;
  platform::add_float_faults(earlier_faults & platform::kInvalid);
}

double most_bytes_to_run(const Pass& pass, const Machine& machine) {
  const std::optional<int> matrices = find_matrices(pass);
  std::vector<Layout> tensors = pass.factors;
  tensors.push_back(pass.result);
  // The threads' own results, packed tables, compressed or sorted entries, and a copy of each tensor.
  double bytes =
      2.0 * kMostBytesApart + double(sizeof(int64_t)) * pass.pattern.count_entries(pass.sizes.data());
  for (int i = 0; i < std::ssize(tensors); ++i) {
    double row = bytes_of(pass.result.type), rows = 1;
    for (const int label : tensors[i].term) (pass.pattern.has(label) ? rows : row) *= pass.sizes[label];
    const bool is_grouped = matrices && i != *matrices;
    bytes += row * (rows + is_grouped * machine.threads * kMostRowsInPiece);
  }
  return bytes;
}

}  // namespace fasteinsum::cpu
