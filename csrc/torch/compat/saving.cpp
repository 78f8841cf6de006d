// Follows einsum, sumproduct_pair and tensordot in ATen's Linear.cpp, and matmul in LinearAlgebra.cpp.
#include "torch/compat/saving.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/variable.h>

namespace fasteinsum {
namespace {

bool holds(const Labels& labels, int label) { return ranges::count(labels, label) > 0; }

// Whether reshape can join these labels, in the order of their numbers, without a copy.
bool can_join(Labels group, const Labels& term, const Operand& operand) {
  ranges::sort(group, std::greater());
  std::optional<int64_t> expected;
  for (int label : group) {
    int64_t size = 1, stride = 0;
    for (size_t axis = 0; axis < term.size(); ++axis) {
      if (term[axis] != label) continue;
      size = operand.sizes[axis];
      stride += operand.strides[axis];
    }
    if (expected && stride != *expected) return false;
    expected = stride * size;
  }
  return true;
}

bool step_reads_in_place(const Labels& term, const Operand& operand, const Labels& own, const Labels& other,
                         const Labels& result, Spelling::Saving rules, int mapped) {
  Labels batch, kept, summed;
  for (int label : own) {
    if (!holds(result, label) && !holds(other, label)) return false;  // it is summed first
    if (label >= mapped)
      (!holds(result, label) ? summed : holds(other, label) ? batch : kept).push_back(label);
  }
  // Such a step goes to mul, which takes any strides.
  if (rules == Spelling::LikeTensordot ? result.empty() : summed.empty()) return true;
  // Under vmap, bmm becomes a matmul, which broadcasts the mapped axes and joins them with the batch.
  ranges::copy_if(result, std::back_inserter(batch), [&](int label) { return label < mapped; });
  return can_join(batch, term, operand) && can_join(kept, term, operand) && can_join(summed, term, operand);
}

// Against such an axis of its right operand, tensordot sums the left one, even if that changes nothing.
bool sums_an_axis_of_one(const Expression& expression, const Operand& right) {
  for (size_t axis = 0; axis < right.sizes.size(); ++axis) {
    if (expression.terms[kRight][axis] >= expression.rank && right.sizes[axis] == 1) return true;
  }
  return false;
}

// Beside a single matrix that learns, matmul folds a stack's batch into its free axis. It takes a stack of
// one for a single matrix too.
bool matmul_reads_in_place(const Expression& expression, std::span<const Operand> operands, Side side) {
  const std::span own = operands[side].sizes, other = operands[1 - side].sizes;
  const bool folds =
      own.size() > 2 &&
      (other.size() <= 2 || (own.size() == 3 && other.size() == 3 && other[0] == 1 && own[0] != 1));
  if (!folds) return matmul_joins_batch(operands, side);
  Labels kept;
  for (size_t axis = 0; int label : expression.terms[side]) {
    if (own[axis++] != 1 && label < expression.rank) kept.push_back(label);
  }
  return can_join(kept, expression.terms[side], operands[side]);
}

// Of the elements that it really holds: a broadcast or a window is not written out.
at::Tensor private_copy(const at::Tensor& operand) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const auto copy_of = [](const at::Tensor& tensor) {
    const Sizes strides = at::infer_dense_strides(tensor.sizes(), tensor.strides());
    return allocate(tensor.sizes(), strides, *element_of(tensor.scalar_type()), tensor.device())
        .copy_(tensor);
  };
  if (operand.is_non_overlapping_and_dense() || operand.numel() == 0) return copy_of(operand);
  at::Tensor distinct = operand;
  int64_t span = 1;
  for (int64_t axis = 0; axis < operand.dim(); ++axis) {
    if (operand.stride(axis) == 0) distinct = distinct.narrow(axis, 0, 1);
    span += (operand.size(axis) - 1) * operand.stride(axis);
  }
  if (span >= distinct.numel()) return copy_of(distinct).expand(operand.sizes());
  return copy_of(operand.as_strided({span}, {1})).as_strided(operand.sizes(), operand.strides());
}

}  // namespace

bool matmul_joins_batch(std::span<const Operand> operands, Side side) {
  std::optional<int64_t> expected;
  for (int back = 3; back <= std::max(std::ssize(operands[0].sizes), std::ssize(operands[1].sizes)); ++back) {
    const auto size_in = [&](const Operand& operand) {
      return back <= std::ssize(operand.sizes) ? operand.sizes.end()[-back] : 1;
    };
    const int64_t size = std::max(size_in(operands[0]), size_in(operands[1]));
    const int64_t stride = size_in(operands[side]) == 1 ? 0 : operands[side].strides.end()[-back];
    if (size == 1) continue;
    if (expected && stride != *expected) return false;
    expected = stride * size;
  }
  return true;
}

std::vector<bool> torch_saves_views(const Expression& expression, std::span<const Operand> operands,
                                    PathSpan path, Spelling::Saving rules, int mapped) {
  const std::vector<Labels> labels = labels_along(expression, operands, path);
  std::vector<bool> views(operands.size()), learns;
  for (const Operand& operand : operands) learns.push_back(operand.learns);
  for (const auto& pair : path) {
    for (Side side : {kLeft, kRight}) {
      const size_t own = pair[side], other = pair[1 - side];
      if (own >= operands.size() || !learns[other]) continue;
      views[own] = rules == Spelling::LikeMatmul
                       ? matmul_reads_in_place(expression, operands, side)
                       : step_reads_in_place(expression.terms[own], operands[own], labels[own], labels[other],
                                             labels[learns.size()], rules, mapped);
    }
    learns.push_back(learns[pair[kLeft]] || learns[pair[kRight]]);
  }
  if (rules == Spelling::LikeTensordot && sums_an_axis_of_one(expression, operands[kRight]))
    views[kLeft] = false;
  return views;
}

void choose_saving(const OriginalSteps& original, at::TensorList operands,
                   std::optional<at::ScalarType> lowered, InlineVector<Saving, 12>& saving) {
  for (size_t i = 0; i < operands.size(); ++i) {
    const bool may_be_lowered = lowered && operands.size() > 2 && operands[i].scalar_type() != *lowered;
    // Where torch has no way to run the call, no program can lean on a copy.
    const bool is_free = !original.is_known || !c10::GradMode::is_enabled();
    saving.push_back(is_free || (original.saves_view[i] && !may_be_lowered) ? Saving::View : Saving::Copy);
  }
}

at::Tensor keep(const at::Tensor& operand, Saving saving) {
  if (operand.is_inference()) saving = Saving::Copy;  // autograd refuses to save it
  if (saving == Saving::AsItIs) return operand;
  at::Tensor kept = saving == Saving::Copy ? private_copy(operand) : operand.tensor_data();
  if (operand.requires_grad())
    torch::autograd::impl::set_gradient_edge(kept, torch::autograd::impl::gradient_edge(operand));
  return kept;
}

}  // namespace fasteinsum
