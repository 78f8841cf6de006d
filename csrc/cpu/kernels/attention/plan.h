// Attention on the CPU. Vectors run along the queries, so a softmax needs no sum across lanes, and a head of
// any width fills them:
//
//   for each block of queries          transposed once, and kept in L2 with their outputs
//     for each block of keys           copied once, with their values
//       for each panel of queries      as wide as a tile
//         scores = keys x panel        in L1
//         weights = exp(scores - the greatest so far)
//         outputs = outputs, rescaled to that greatest score, + values x weights
//
// With a few queries, as in decoding, vectors run along the keys' own rows instead (few_queries.h).
#pragma once

#include "core/attention.h"
#include "cpu/kernel.h"

namespace fasteinsum::cpu {

constexpr int64_t kFewQueriesKeys = 64;  // in a block

struct AttentionPlan {
  Attention node;
  Attention::Axes batch, queries, keys;
  int64_t batch_count, query_count, key_count;
  int64_t depth, width;  // of a key and of a value
  // Of the elements in one row of a tensor. Empty if they are adjacent.
  std::array<std::vector<int64_t>, Attention::kTensors> columns = {};

  bool has_few_queries = false;
  bool fetches = false;   // for few queries, keys and values ahead of their use
  bool in_pairs = false;  // of bfloat16, which one instruction multiplies and adds
  int64_t query_block = 0, key_block = 0;
  // Threads may share the keys in parts. Forward then merges their outputs, and backward takes two passes.
  int64_t key_part = 0, key_parts = 1;
  int64_t bias_slots = 1;  // transposed blocks of the bias that are kept for the next matrix

  int64_t query_blocks() const { return ceil_div(query_count, query_block); }
  int64_t partial_pitch() const { return round_up(width + 2, kLineBytes / sizeof(float)); }
};

// Some queries of one matrix against some of its keys.
struct AttentionItem {
  int64_t matrix;
  Range queries, keys;
  bool for_queries = true, for_keys = true;  // whose gradients are wanted. The bias's goes with the keys'.
  int64_t bias_copy = 0;
};

struct AttentionJob {
  const Buffer* tensors;
  char* scratch;
  char* partials;  // for each part of the keys and each query: its output, greatest score and sum
  Watch* watch;
  std::atomic<bool>* is_not_finite;
  // Gives the thread's items in turn, and then false.
  std::function<bool(AttentionItem&)> next;

  bool should_stop() const { return watch && watch->should_stop(); }
};

struct AttentionLoops {
  int64_t (*scratch_bytes)(const AttentionPlan&);
  void (*run)(const AttentionPlan&, const AttentionJob&);
  void (*merge)(const AttentionPlan&, const AttentionJob&);
};

AttentionLoops attention_loops(const AttentionPlan& plan, Isa isa);

}  // namespace fasteinsum::cpu
