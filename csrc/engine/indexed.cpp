#include "engine/indexed.h"

#include <utility>

#include "cpu/task.h"
#include "engine/run.h"

namespace fasteinsum {
namespace {

void require(bool holds, const char* fault) {
  if (!holds) throw Mistake(fault);
}

}  // namespace

IndexedCall::IndexedCall(const IndexedEquation& equation, bool is_compressed,
                         std::span<const Addressed> indices, std::span<const Addressed> factors,
                         const cpu::Machine& machine)
    : equation_(equation), factors_(factors), machine_(machine) {
  constexpr const char* kMisfit = "a sparse operand's indices and values do not fit each other, or its shape";
  require(indices.size() == equation.indexed.size() && indices.size() > is_compressed && !factors.empty() &&
              factors.size() == equation.terms.size() && indices.back().operand.sizes.size() == 1,
          kMisfit);
  type = factors[0].operand.type;
  step_ = {type, equation.semiring, indices.back().operand.sizes[0], {}, is_compressed, {}, {}, {}, 1};
  require(cpu::has_indexed_kernel(type, equation.semiring), "the sparse kernels do not take this dtype");
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const auto& [index, data] = indices[axis];
    const int64_t size = size_of(equation.indexed[axis]),
                  length = axis == 0 && is_compressed ? size + 1 : step_.entries;
    require(index.type == Element::I32 || index.type == Element::I64,
            "a sparse operand's indices must be int32 or int64");
    require(index.sizes.size() == 1 && index.sizes[0] == length, kMisfit);
    step_.coordinates.push_back({data, index.strides[0], index.type == Element::I64, size});
  }
  for (size_t i = 0; i <= factors.size(); ++i) {
    const Labels& term = i < factors.size() ? equation.terms[i] : equation.output;
    const auto size = [&](int label) { return size_of(label); };
    require(i == factors.size() ||
                (factors[i].operand.type == type && ranges::equal(term, factors[i].operand.sizes, {}, size)),
            kMisfit);
    for (int label : term) {
      if (label != IndexedEquation::kEntry && !ranges::count(equation.indexed, label) &&
          !ranges::count(dense_, label) && size(label) != 1)
        dense_.push_back(label);
    }
  }
  choose_inner_label();
  double elements = 1;
  for (int label : equation.output) elements *= sizes.emplace_back(size_of(label));
  if (elements > 0x1p58) throw OutOfMemory("einsum: cannot allocate a result of more than 2^58 elements");
  for (int64_t size : sizes) step_.result_elements *= size;
  strides = strides_with_inner_last(equation.output);
  for (int label : dense_) step_.dense_sizes.push_back(size_of(label));
  for (size_t i = 0; i < factors.size(); ++i)
    step_.factors.push_back(indexed(equation.terms[i], factors[i].operand.strides, factors[i].data));
  step_.result = indexed(equation.output, strides, nullptr);
}

// One that fills a vector, and of those the one that is contiguous already in most factors.
void IndexedCall::choose_inner_label() {
  double best = 0;
  for (int label : dense_) {
    double holders = 0, contiguous = 0;
    for (size_t i = 0; i < factors_.size(); ++i) {
      const Labels& term = equation_.terms[i];
      const size_t axis = ranges::find(term, label) - term.begin();
      holders += axis < term.size();
      contiguous += axis < term.size() && factors_[i].operand.strides[axis] == 1;
    }
    const double score =
        holders == 0 ? 0
                     : std::min(size_of(label), machine_.geometry().lanes(type)) * (1 + contiguous / holders);
    if (score > best) inner_ = label;
    best = std::max(best, score);
  }
}

Sizes IndexedCall::strides_with_inner_last(const Labels& term) const {
  Sizes laid(term.size(), 1);
  int64_t stride = inner_ && ranges::count(term, *inner_) ? std::max<int64_t>(size_of(*inner_), 1) : 1;
  for (int axis = term.size() - 1; axis >= 0; --axis) {
    if (term[axis] != inner_)
      laid[axis] = std::exchange(stride, stride * std::max<int64_t>(size_of(term[axis]), 1));
  }
  return laid;
}

cpu::IndexedTensor IndexedCall::indexed(const Labels& term, std::span<const int64_t> its_strides,
                                        char* data) const {
  const auto stride_of = [&](int label) {
    int64_t stride = 0;
    for (size_t axis = 0; axis < term.size(); ++axis) stride += term[axis] == label ? its_strides[axis] : 0;
    return stride;
  };
  cpu::IndexedTensor tensor = {data, stride_of(IndexedEquation::kEntry), {}, {}};
  for (int label : equation_.indexed) tensor.along_coordinates.push_back(stride_of(label));
  for (int label : dense_) tensor.along_dense.push_back(stride_of(label));
  return tensor;
}

// Only a factor that the entries will mostly read anyway.
void IndexedCall::copy_if_it_gains(size_t factor, std::vector<std::unique_ptr<char[]>>& copies) {
  constexpr double kMostRowsForEntry = 4;
  const Labels& term = equation_.terms[factor];
  const auto& [operand, data] = factors_[factor];
  const size_t axis = ranges::find(term, *inner_) - term.begin();
  if (axis == term.size() || operand.strides[axis] == 1 || operand.strides[axis] == 0 || operand.bytes() == 0)
    return;
  double rows = 1;
  for (int label : term) rows *= ranges::count(dense_, label) ? 1 : size_of(label);
  if (rows > kMostRowsForEntry * step_.entries || ranges::count(operand.strides, 0)) return;

  const Sizes laid = strides_with_inner_last(term);
  Dims dims;
  for (size_t i = 0; i < term.size(); ++i) {
    if (operand.sizes[i] > 1) dims.push_back({operand.sizes[i], {operand.strides[i], 0, laid[i]}});
  }
  char* const copy = copies.emplace_back(new char[size_t(operand.bytes())]).get();
  cpu::run_unary(dims, type, type, data, copy, machine_);
  step_.factors[factor] = indexed(term, laid, copy);
}

void IndexedCall::run(char* result, void (*poll)()) {
  std::vector<std::unique_ptr<char[]>> copies;
  for (size_t factor = 0; factor < factors_.size() && inner_ && equation_.may_copy; ++factor)
    copy_if_it_gains(factor, copies);
  step_.result.data = result;
  Watch watch(poll, nullptr);
  const bool is_valid = cpu::run_indexed(step_, machine_, &watch);
  watch.throw_if_stopped();
  require(is_valid,
          "a sparse operand has an index that is out of range, or row pointers that are out of order");
  note_indexed_call();
}

}  // namespace fasteinsum
