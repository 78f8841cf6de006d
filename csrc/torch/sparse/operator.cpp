// A sparse call as the operator fasteinsum::sparse_einsum, which torch.func, forward mode and the tracers can
// see. It is planned where it runs, so a traced graph keeps the checks of its indices and of its range.
#include "torch/sparse/entry.h"

#include <ATen/OpMathType.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <torch/library.h>

#include "python/planner.h"
#include "torch/autograd/record.h"

namespace fasteinsum {
namespace {

using Kernel = at::Tensor(const SparseExpression&, at::TensorList, const SparseOptions&);

template <Kernel Function>
at::Tensor unpacking(at::IntArrayRef words, at::TensorList operands, std::string_view semiring,
                     int64_t memory_limit) {
  return with_einsum_errors([&] {
    const SparseExpression expression = SparseExpression::unpacked({words.data(), words.size()});
    TORCH_CHECK(operands.size() == expression.operand_count(),
                "a sparse einsum has too few operands, or too many");
    return Function(expression, operands, {semiring_named(semiring).value_or(Semiring::Plain), memory_limit});
  });
}

at::Tensor compute_sparse(const SparseExpression& expression, at::TensorList operands,
                          const SparseOptions& options) {
  const char* found = obstacle(operands);
  TORCH_CHECK(!found, "fasteinsum::sparse_einsum cannot run with ", found);
  return below_autograd([&] { return sparse_einsum(expression, operands, options).contiguous(); });
}

at::Tensor give_sparse_shape(const SparseExpression& expression, at::TensorList operands,
                             const SparseOptions&) {
  const c10::SymDimVector sizes = label_sizes(expression, operands);
  c10::SymDimVector shape;
  for (int label : expression.output) shape.push_back(sizes[label]);
  return operands[0].new_empty_symint(shape, at::toOpMathType(operands[0].scalar_type()));
}

at::Tensor compute_sparse_with_derivatives(const SparseExpression& given, at::TensorList as_given,
                                           const SparseOptions& options) {
  if (!has_derivatives(as_given))
    return below_autograd([&] { return call_sparse_operator(given, as_given, options); });
  Tensors operands(as_given.begin(), as_given.end());
  const SparseExpression expression = without_diagonals(given, operands);
  if (options.semiring != Semiring::Plain) return sparse_einsum_in_semiring(expression, operands, options);
  at::Tensor result = below_autograd([&] { return call_sparse_operator(expression, operands, options); });
  if (needs_gradient(operands)) result = record_sparse(expression, operands, result, options.memory_limit);
  const auto multiply = [&](at::TensorList changed, size_t) {
    return call_sparse_operator(expression, changed, options);
  };
  if (ranges::any_of(operands, has_tangent))
    result._set_fw_grad(tangent_of_product(operands, multiply), 0, false);
  return result;
}

// The mapped axis becomes one more label.
at::Tensor compute_sparse_mapped(const SparseExpression& given, at::TensorList operands,
                                 const SparseOptions& options) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  TORCH_CHECK(layer, "einsum: a tensor has escaped from inside vmap");
  if (!at::functorch::isBatchedAtLevel(operands, layer->layerId()))
    return call_sparse_operator(given, operands, options);

  SparseExpression expression = given;
  const int mapped = expression.label_count();
  Tensors unwrapped;
  for (Labels& term : expression.terms) {
    auto [tensor, axis] = at::functorch::unwrapTensorAtLevel(operands[unwrapped.size()], layer->layerId());
    if (axis) term.insert(term.begin() + *axis, mapped);
    unwrapped.push_back(std::move(tensor));
  }
  for (Pattern& pattern : expression.patterns) {
    const at::TensorList arrays = operands.slice(unwrapped.size(), pattern.arrays());
    const bool is_mapped = at::functorch::isBatchedAtLevel(arrays, layer->layerId());
    if (is_mapped && pattern.leading == 0)
      throw Mistake("vmap cannot map over the indices of a sparse operand");
    for (const at::Tensor& array : arrays) {
      auto [tensor, axis] = at::functorch::unwrapTensorAtLevel(array, layer->layerId());
      c10::SymDimVector shape = {layer->batchSize()};
      shape.append(array.sym_sizes().begin(), array.sym_sizes().end());
      unwrapped.push_back(axis ? tensor.movedim(*axis, 0) : is_mapped ? tensor.expand_symint(shape) : tensor);
    }
    if (!is_mapped) continue;
    pattern.labels.insert(pattern.labels.begin(), mapped);
    pattern.sizes.insert(pattern.sizes.begin(), 0);
    ++pattern.leading;
  }
  // A pass writes the labels of its pattern outermost.
  const auto is_free = [&](int label) { return !given.is_in_patterns(label); };
  const int64_t axis =
      expression.is_in_patterns(mapped) ? 0 : ranges::find_if(given.output, is_free) - given.output.begin();
  expression.output.insert(expression.output.begin() + axis, mapped);
  return at::functorch::makeBatched(call_sparse_operator(expression, unwrapped, options), axis,
                                    layer->layerId());
}

TORCH_LIBRARY_FRAGMENT(fasteinsum, library) {
  using c10::DispatchKey;
  library.def("sparse_einsum(int[] expression, Tensor[] operands, str semiring, int memory_limit) -> Tensor");
  library.impl("sparse_einsum", DispatchKey::CompositeExplicitAutograd, TORCH_FN(unpacking<compute_sparse>));
  library.impl("sparse_einsum", DispatchKey::Meta, TORCH_FN(unpacking<give_sparse_shape>));
  library.impl("sparse_einsum", DispatchKey::Autograd, TORCH_FN(unpacking<compute_sparse_with_derivatives>));
  library.impl("sparse_einsum", DispatchKey::FuncTorchBatched, TORCH_FN(unpacking<compute_sparse_mapped>));
}

}  // namespace

at::Tensor call_sparse_operator(const SparseExpression& expression, at::TensorList operands,
                                const SparseOptions& options) {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("fasteinsum::sparse_einsum", "")
                                 .typed<decltype(unpacking<compute_sparse>)>();
  return handle.call(expression.packed(), operands, kSemiringNames[int(options.semiring)],
                     options.memory_limit);
}

}  // namespace fasteinsum
