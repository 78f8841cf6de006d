#include "torch/attention/entry.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty_like.h>

#include "cpu/task.h"
#include "engine/results.h"
#include "torch/run.h"

namespace fasteinsum {
namespace {

constexpr int64_t kMostBytesOfBiasCopies = 16 << 20;

// A problem that has been checked, with its operands in place.
struct BoundAttention {
  explicit BoundAttention(const AttentionProblem& problem)
      : expression(parse(problem.equation, problem.operands)),
        sizes(sizes_of_attention(*expression, TensorOperands(problem.operands))),
        placed{{*expression, sizes, *element_of(problem.operands[0].scalar_type()), problem.options}},
        output(first_labels(expression->rank)),
        output_shape(sizes.begin(), sizes.begin() + expression->rank),
        log_shape(output_shape) {
    for (const at::Tensor& operand : problem.operands) {
      const size_t place = operands.size();
      placed.place(Attention::Tensor(place), expression->terms[place],
                   operands.emplace_back(operand.is_neg() ? operand.resolve_neg() : operand));
    }
    for (int label : output)
      log_shape[label] = role_of(*expression, label) == Role::Feature ? 1 : sizes[label];
    log_shape.push_back(2);
    placed.node.has_log_in_parts = true;
  }

  bool run() const {
    return placed.call().run(placed.tensors, spellings::kOperator, poll_signals_above_autograd);
  }

  std::shared_ptr<const Expression> expression;
  Sizes sizes;
  PlacedAttention placed;
  Labels output;
  Sizes output_shape, log_shape;
  Tensors operands;
};

at::Tensor allocate_dense(const Sizes& shape, Element type) {
  check_result_size(shape);
  return allocate(shape, contiguous_strides(shape), type, c10::kCPU);
}

// By label, the sizes of the gradient that the kernels write for an operand. It has every label along which
// the operand meets different keys or queries, even one that the operand is broadcast along.
Sizes written_sizes(const BoundAttention& bound, Attention::Tensor operand) {
  const auto varies = [&](int term, int label) {
    const Labels& labels = bound.expression->terms[term];
    const auto found = ranges::find(labels, label);
    return found != labels.end() && bound.operands[term].size(found - labels.begin()) > 1;
  };
  Sizes sizes = bound.sizes;
  for (int label = 0; label < std::ssize(sizes); ++label) {
    const Role role = role_of(*bound.expression, label);
    const bool is_query = role == Role::Query || (role == Role::Batch && !varies(Attention::kKey, label) &&
                                                  !varies(Attention::kValue, label));
    const bool lacks = operand == Attention::kQuery
                           ? role == Role::Key || role == Role::Feature
                           : is_query || role == (operand == Attention::kKey ? Role::Feature : Role::Dot);
    if (lacks) sizes[label] = 1;
  }
  return sizes;
}

// Zeros with one axis for each label, after one for the threads' copies. The queries are innermost, as in the
// scores.
at::Tensor start_bias_gradient(BoundAttention& bound) {
  const Labels all = first_labels(bound.sizes.size());
  Sizes shape =
            with_all_labels(bound.operands.back(), bound.expression->terms.back(), all.size()).sizes().vec(),
        strides(all.size());
  Attention& node = bound.placed.node;
  node.bias_copy_stride = 1;
  for (const bool of_queries : {true, false}) {
    for (int label = all.size(); label-- > 0;) {
      if ((role_of(*bound.expression, label) == Role::Query) == of_queries)
        strides[label] = std::exchange(node.bias_copy_stride, node.bias_copy_stride * shape[label]);
    }
  }
  const Element type = accumulator_of(node.type);
  // Threads need copies only where they would add to the same numbers.
  int64_t sharing = 1;
  for (const int label : all) {
    const Role role = role_of(*bound.expression, label);
    if (shape[label] == 1 && (role == Role::Batch || role == Role::Key)) sharing *= bound.sizes[label];
  }
  node.bias_copies = std::clamp<int64_t>(kMostBytesOfBiasCopies / (node.bias_copy_stride * bytes_of(type)), 1,
                                         std::min<int64_t>(at::get_num_threads(), sharing));
  shape.insert(shape.begin(), node.bias_copies);
  strides.insert(strides.begin(), node.bias_copy_stride);
  const at::Tensor copies = allocate(shape, strides, type, c10::kCPU).zero_();
  bound.placed.place(Attention::kBiasGradient, all, copies[0]);
  return copies;
}

// Our kernels transpose several times as fast as torch's copy, but do not round.
void copy_into(const at::Tensor& to, const at::Tensor& from) {
  if (to.dtype() != from.dtype()) return void(to.copy_(from));
  Dims dims;
  for (int axis = 0; axis < to.dim(); ++axis) {
    if (to.size(axis) > 1) dims.push_back({to.size(axis), {from.stride(axis), 0, to.stride(axis)}});
  }
  const Element type = *element_of(to.scalar_type());
  cpu::run_unary(dims, type, type, from.const_data_ptr(), to.data_ptr(), on_torchs_threads(host_machine()));
}

}  // namespace

void PlacedAttention::place(Attention::Tensor which, std::span<const int> term, const at::Tensor& tensor) {
  check_storage(tensor);
  node.place(which, term, operand_of(tensor));
  tensors[which] = {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()))};
}

AttentionCall PlacedAttention::call(int64_t memory_limit) const {
  cpu::Machine machine = on_torchs_threads(host_machine());
  machine.keep_to(memory_limit);
  return {node, machine};
}

AttentionResults compute_attention(const AttentionProblem& problem, bool keeps_log_sums) {
  BoundAttention bound(problem);
  const Element type = bound.placed.node.type;
  const at::Tensor output = allocate_dense(bound.output_shape, type);
  const at::Tensor log_sums =
      keeps_log_sums ? allocate_dense(bound.log_shape, accumulator_of(type)) : at::Tensor();
  bound.placed.place(Attention::kOutput, bound.output, output);
  if (keeps_log_sums) bound.placed.place(Attention::kLogSum, bound.output, log_sums);
  if (output.numel() > 0) bound.run();
  return {output, log_sums};
}

std::vector<at::Tensor> compute_attention_gradients(const AttentionProblem& problem, at::TensorList at_output,
                                                    bool bias_learns) {
  BoundAttention bound(problem);
  const Element type = bound.placed.node.type;
  const auto fits = [&](int index, const Sizes& shape, Element of) {
    return at_output[index].sizes() == shape && at_output[index].scalar_type() == scalar_type_of(of);
  };
  if (at_output.size() != 3 || !fits(0, bound.output_shape, type) || !fits(1, bound.output_shape, type) ||
      !fits(2, bound.log_shape, accumulator_of(type)) || (bias_learns && problem.operands.size() < 4))
    throw Mistake("these are not the results of this attention");
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& operand : problem.operands.slice(0, 3 + bias_learns))
    gradients.push_back(at::empty_like(operand));
  if (ranges::count(bound.sizes, 0)) {
    const std::vector<at::Tensor> unfused = unfused_attention_gradients(problem, at_output[0]);
    for (size_t i = 0; i < gradients.size(); ++i) gradients[i].copy_(unfused[i]);
    return gradients;
  }
  const at::Tensor cotangent = at_output[0].resolve_neg(), log_sums = at_output[2].contiguous();
  bound.placed.place(Attention::kCotangent, bound.output, cotangent);
  bound.placed.place(Attention::kOutput, bound.output, at_output[1]);
  bound.placed.place(Attention::kLogSum, bound.output, log_sums);
  at::Tensor to_sum[4];
  for (const Attention::Tensor operand : {Attention::kQuery, Attention::kKey, Attention::kValue}) {
    const auto place = Attention::Tensor(int(Attention::kQueryGradient) + operand);
    const Sizes sizes = written_sizes(bound, operand);
    if (c10::multiply_integers(sizes) == gradients[operand].numel())
      bound.placed.place(place, bound.expression->terms[operand], gradients[operand]);
    else
      bound.placed.place(place, first_labels(sizes.size()), to_sum[operand] = allocate_dense(sizes, type));
  }
  const at::Tensor copies = bias_learns ? start_bias_gradient(bound) : at::Tensor();
  bound.run();
  if (bias_learns) {
    // torch's sum along the first axis is several times slower on these strides.
    const at::Tensor& total = to_sum[Attention::kBias] = copies[0];
    for (int64_t copy = 1; copy < copies.size(0); ++copy) total.add_(copies[copy]);
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (to_sum[i].defined())
      copy_into(gradients[i], summed_to_operand(to_sum[i], problem.operands[i], bound.expression->terms[i]));
  }
  return gradients;
}

}  // namespace fasteinsum
