#include "torch/autograd/operator.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/einsum_native.h>
#include <torch/library.h>

#include "torch/autograd/node.h"
#include "torch/overrides/dispatcher.h"

namespace fasteinsum {
namespace {

// The operator's `path` is one list of all its pairs.
Path pairs_of(at::IntArrayRef numbers, size_t operands) {
  TORCH_CHECK(numbers.empty() || numbers.size() == 2 * (operands - 1),
              "einsum: the path has the wrong length");
  Path path(numbers.size() / 2);
  std::vector<bool> is_used(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) {
    TORCH_CHECK(numbers[i] >= 0 && size_t(numbers[i]) < operands + i / 2 && !is_used[numbers[i]],
                "einsum: the path is none");
    is_used[numbers[i]] = true;
    path[i / 2][i % 2] = numbers[i];
  }
  return path;
}

Options options_for(int64_t mapped, PathSpan path, bool contiguous) {
  Spelling spelling = spellings::kOperator;
  if (contiguous) spelling.layout = path.empty() ? Spelling::Rows : Spelling::RowsFromThree;
  return {.spelling = spelling, .mapped = int(std::clamp<int64_t>(mapped, 0, 256)), .original_path = path};
}

at::Tensor compute(std::string_view equation, at::TensorList operands, int64_t mapped, at::IntArrayRef path,
                   bool contiguous) {
  TORCH_CHECK(!operands.empty(), "einsum needs an operand");
  const char* found = obstacle(operands);
  TORCH_CHECK(!found, "fasteinsum::einsum cannot run with ", found);
  const at::AutoDispatchBelowADInplaceOrView guard;
  const Path pairs = pairs_of(path, operands.size());
  const at::Tensor result =
      *observed_einsum(equation, operands, options_for(mapped, pairs, contiguous),
                       [&](at::TensorList given) { return at::native::einsum(equation, given); });
  return result.is_alias_of(operands[0]) ? result.clone() : result;
}

at::Tensor compute_with_derivatives(std::string_view equation, at::TensorList operands, int64_t mapped,
                                    at::IntArrayRef path, bool contiguous) {
  const Path pairs = pairs_of(path, operands.size());
  const auto compute_below = [&] {
    return below_autograd([&] { return call_operator(equation, operands, mapped, pairs, contiguous); });
  };
  if (!has_derivatives(operands)) return compute_below();
  Options options = options_for(mapped, pairs, contiguous);
  options.in_stages = true;
  if (const auto expression = parse(equation, operands); ranges::none_of(expression->terms, has_repeats)) {
    // A compiler's tensors have no sizes to plan with, and it hands us single steps.
    if (operands.size() <= 2 && obstacle(operands))
      return differentiate(*expression, left_to_right(operands.size()), operands, compute_below(), mapped);
    if (const SharedPlan plan = plan_in_stages(equation, operands, options); plan->stages.size() == 1)
      return differentiate(*expression, plan->path, operands, compute_below(), mapped);
  }
  Tensors tensors(operands.begin(), operands.end());
  return *einsum(equation, tensors, options);
}

// The mapped axis becomes one more label, the first of the result.
at::Tensor compute_mapped(std::string_view equation, at::TensorList operands, int64_t mapped,
                          at::IntArrayRef path, bool contiguous) {
  const Path pairs = pairs_of(path, operands.size());
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, "einsum: a tensor has escaped from inside vmap");
  if (!at::functorch::isBatchedAtLevel(operands, layer->layerId()))
    return call_operator(equation, operands, mapped, pairs, contiguous);

  Expression expression = *parse(equation, operands);
  ++expression.rank;
  ++expression.label_count;
  Tensors unwrapped;
  for (Labels& term : expression.terms) {
    auto [tensor, axis] = at::functorch::unwrapTensorAtLevel(operands[unwrapped.size()], layer->layerId());
    for (int& label : term) ++label;
    if (axis) term.insert(term.begin() + *axis, 0);
    unwrapped.push_back(std::move(tensor));
  }
  return at::functorch::makeBatched(
      call_operator(spell(expression), unwrapped, mapped + 1, pairs, contiguous), 0, layer->layerId());
}

TORCH_LIBRARY(fasteinsum, library) {
  library.def(
      "einsum(str equation, Tensor[] operands, int mapped=0, int[] path=[], bool contiguous=False) -> "
      "Tensor");
  library.impl("einsum", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(compute));
  library.impl("einsum", c10::DispatchKey::Autograd, TORCH_FN(compute_with_derivatives));
  library.impl("einsum", c10::DispatchKey::FuncTorchBatched, TORCH_FN(compute_mapped));
  for (c10::DispatchKey lazy : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative})
    library.impl("einsum", lazy, torch::CppFunction::makeFallthrough());
}

}  // namespace

at::Tensor call_operator(std::string_view equation, at::TensorList operands, int64_t mapped, PathSpan path,
                         bool contiguous) {
  at::DimVector numbers;
  for (const auto& pair : path) numbers.append(pair.begin(), pair.end());
  static const auto handle =
      c10::Dispatcher::singleton().findSchemaOrThrow("fasteinsum::einsum", "").typed<decltype(compute)>();
  return handle.call(equation, operands, mapped, numbers, contiguous);
}

}  // namespace fasteinsum
