// Attention on tensors on the CPU. python/fasteinsum/_torch/attention.py has the way for other devices.
#pragma once

#include <numeric>

#include "engine/attention.h"
#include "torch/tensors.h"

namespace fasteinsum {

// Fills in an attention's tensors, and keeps their addresses. They must outlive it.
struct PlacedAttention {
  void place(Attention::Tensor which, std::span<const int> term, const at::Tensor& tensor);
  AttentionCall call(int64_t memory_limit = INT64_MAX) const;

  Attention node;
  Buffer tensors[Attention::kTensors] = {};
};

// A query, a key, a value and perhaps a bias, with their equation.
struct AttentionProblem {
  std::string_view equation;
  at::TensorList operands;
  AttentionOptions options;
};

// The output, and the logarithm of each row's sum in two parts. That has the output's axes, with size 1 for
// features.
using AttentionResults = std::tuple<at::Tensor, at::Tensor>;

// Through the operator fasteinsum::attention, which has all derivatives.
AttentionResults call_attention(const AttentionProblem& problem);

// These two know nothing of autograd. `at_output` is the cotangent and then both results.
AttentionResults compute_attention(const AttentionProblem& problem, bool keeps_log_sums);
std::vector<at::Tensor> compute_attention_gradients(const AttentionProblem& problem, at::TensorList at_output,
                                                    bool bias_learns);

// The same from torch's own operators, with all the scores written out. Higher derivatives go through these.
at::Tensor unfused_attention(const AttentionProblem& problem);
std::vector<at::Tensor> unfused_attention_gradients(const AttentionProblem& problem,
                                                    const at::Tensor& cotangent);

// A view with one axis for each label, and the way back from a gradient that is laid out so.
at::Tensor with_all_labels(const at::Tensor& tensor, const Labels& term, int label_count);
at::Tensor summed_to_operand(const at::Tensor& gradient, const at::Tensor& operand, const Labels& term);

inline Labels first_labels(int count) {
  Labels labels(count);
  std::iota(labels.begin(), labels.end(), 0);
  return labels;
}

}  // namespace fasteinsum
