#include "cpu/pass_task.h"

#include "cpu/task.h"
#include "platform/float_state.h"

namespace fasteinsum::cpu {

PassTask::PassTask(Pass& pass, const Machine& machine) : machine_(machine) {
  const Pattern& pattern = pass.pattern;
  for (const Layout& factor : pass.factors) {
    for (int label : factor.term) {
      const bool is_free = label != pattern.entry && !ranges::count(pattern.labels, label);
      if (is_free && !ranges::count(dense_, label) && pass.sizes[label] != 1) dense_.push_back(label);
    }
  }
  inner_ = choose_inner_label(pass);
  if (pass.result.strides.empty()) pass.result.strides = pass.dense_strides(pass.result.term, inner_);
  pass_ = pass;
  cycles = price_indexed(step_with(pass.sizes[pattern.entry]), machine);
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

IndexedTensor PassTask::indexed(const Layout& layout) const {
  IndexedTensor tensor = {nullptr, layout.stride_of(pass_.pattern.entry), {}, {}};
  for (int label : pass_.pattern.labels) tensor.along_coordinates.push_back(layout.stride_of(label));
  for (int label : dense_) tensor.along_dense.push_back(layout.stride_of(label));
  return tensor;
}

// Without addresses.
IndexedStep PassTask::step_with(int64_t entries) const {
  const Pattern& pattern = pass_.pattern;
  IndexedStep step = {pass_.result.type,
                      pass_.semiring,
                      entries,
                      {},
                      pattern.is_compressed,
                      {},
                      {},
                      indexed(pass_.result),
                      1};
  for (size_t axis = 0; const Layout& array : pass_.indices)
    step.coordinates.push_back(
        {nullptr, array.strides[0], array.type == Element::I64, pattern.sizes[axis++]});
  for (int label : dense_) step.dense_sizes.push_back(pass_.sizes[label]);
  for (const Layout& factor : pass_.factors) step.factors.push_back(indexed(factor));
  for (int label : pass_.result.term)
    step.result_elements *= label == pattern.entry ? entries : pass_.sizes[label];
  return step;
}

// Into a layout with the inner label last, if the entries will mostly read the factor anyway.
std::unique_ptr<char[]> PassTask::copy_if_it_gains(size_t factor, IndexedStep& step) const {
  constexpr double kMostRowsForEntry = 4;
  const auto& [term, strides, type] = pass_.factors[factor];
  const int64_t along_inner = pass_.factors[factor].stride_of(inner_);
  if (!pass_.may_copy || along_inner == 0 || along_inner == 1 || ranges::count(strides, 0)) return nullptr;
  const Layout laid = {term, pass_.dense_strides(term, inner_), type};
  Dims dims;
  double rows = 1, elements = 1;
  for (size_t axis = 0; int label : term) {
    const int64_t size = label == pass_.pattern.entry ? step.entries : pass_.sizes[label];
    rows *= ranges::count(dense_, label) ? 1 : size;
    elements *= size;
    if (size > 1) dims.push_back({size, {strides[axis], 0, laid.strides[axis]}});
    ++axis;
  }
  if (elements == 0 || rows > kMostRowsForEntry * step.entries || has_repeats(term)) return nullptr;
  std::unique_ptr<char[]> copy(new char[size_t(elements) * bytes_of(type)]);
  run_unary(dims, type, type, step.factors[factor].data, copy.get(), machine_);
  step.factors[factor] = indexed(laid);
  step.factors[factor].data = copy.get();
  return copy;
}

void PassTask::run(const Buffer* operands, const Buffer& result, const Context& context) const {
  IndexedStep step = step_with(context.sizes[pass_.pattern.entry]);
  for (IndexedTensor& factor : step.factors) factor.data = operands++->data;
  for (Coordinates& array : step.coordinates) array.data = operands++->data;
  step.result.data = result.data;
  std::vector<std::unique_ptr<char[]>> copies;
  for (size_t factor = 0; factor < step.factors.size(); ++factor) {
    if (auto copy = copy_if_it_gains(factor, step)) copies.push_back(std::move(copy));
  }
  // A pass may read little of its factors, so its check goes by the processor's flags, and scans nothing.
  if (pass_.is_checked) platform::clear_float_faults();
  if (!run_indexed(step, machine_, context.watch)) throw Mistake(kIndexOutOfRange);
  if (!pass_.is_checked) return;
  if (platform::float_faults() & platform::kOverflow) context.findings->overflow = true;
  if (platform::float_faults() & platform::kUnderflow) context.findings->underflow = true;
}

}  // namespace fasteinsum::cpu
