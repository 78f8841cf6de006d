// Follows einsum, sumproduct_pair and tensordot in ATen's Linear.cpp, and matmul in LinearAlgebra.cpp.
#include "torch/saving.h"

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
                         const Labels& result, Spelling spelling) {
  Labels batch, kept, summed;
  for (int label : own) {
    if (!holds(result, label) && !holds(other, label)) return false;  // it is summed first
    (!holds(result, label) ? summed : holds(other, label) ? batch : kept).push_back(label);
  }
  if (summed.empty() && spelling != Spelling::Tensordot) return true;  // by mul, which takes any strides
  return can_join(batch, term, operand) && can_join(kept, term, operand) && can_join(summed, term, operand);
}

// Against such an axis of its right operand, tensordot sums the left one, even if that changes nothing.
bool sums_an_axis_of_one(const Expression& expression, const Operand& right) {
  for (size_t axis = 0; axis < right.sizes.size(); ++axis) {
    if (expression.terms[kRight][axis] >= expression.rank && right.sizes[axis] == 1) return true;
  }
  return false;
}

// Beside a single matrix that needs a gradient, matmul folds a stack's batch into its free axis. We count
// that as a copy, which is always safe. It takes a stack of one for a single matrix too.
bool matmul_reads_in_place(std::span<const Operand> operands, Side side) {
  const std::span own = operands[side].sizes, other = operands[1 - side].sizes;
  const bool may_fold =
      own.size() > 2 && (other.size() <= 2 || (other.size() == 3 && other[0] == 1 && own[0] != 1));
  return !may_fold && matmul_joins_batch(operands, side);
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

std::vector<bool> torch_reads_in_place(const Expression& expression, std::span<const Operand> operands,
                                       const Path& path, Spelling spelling) {
  if (spelling == Spelling::Matmul)
    return {matmul_reads_in_place(operands, kLeft), matmul_reads_in_place(operands, kRight)};
  const std::vector<Labels> labels = labels_along(expression, operands, path);
  std::vector<bool> in_place(operands.size());
  for (size_t step = 0; step < path.size(); ++step) {
    for (int side : {0, 1}) {
      const size_t own = path[step][side];
      if (own >= operands.size()) continue;
      in_place[own] =
          step_reads_in_place(expression.terms[own], operands[own], labels[own], labels[path[step][1 - side]],
                              labels[operands.size() + step], spelling);
    }
  }
  if (spelling == Spelling::Tensordot && sums_an_axis_of_one(expression, operands[kRight]))
    in_place[kLeft] = false;
  return in_place;
}

void choose_saving(const OriginalSteps& original, at::TensorList operands,
                   std::optional<at::ScalarType> lowered, InlineVector<Saving, 12>& saving) {
  // Where torch has no way to run the call, no program can lean on a copy.
  const bool is_beyond_torch = original.path.empty();
  InlineVector<bool, 24> learns;
  for (const at::Tensor& operand : operands) {
    learns.push_back(operand.requires_grad());
    saving.push_back(is_beyond_torch || !c10::GradMode::is_enabled() ? Saving::View : Saving::Copy);
  }
  for (const auto& pair : original.path) {
    learns.push_back(learns[pair[0]] || learns[pair[1]]);
    for (int side : {0, 1}) {
      const size_t own = pair[side];
      if (own >= operands.size() || !original.reads_in_place[own] || !learns[pair[1 - side]]) continue;
      const bool may_be_lowered = lowered && operands.size() > 2 && operands[own].scalar_type() != *lowered;
      if (!may_be_lowered) saving[own] = Saving::View;
    }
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
