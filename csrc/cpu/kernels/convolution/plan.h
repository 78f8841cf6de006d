// Convolutions on the CPU. A block of positions is copied into a *patch*: for each channel a flat plane, with
// zeros for the padding. A tap is then an offset into that plane, and vectors run along it:
//
//   patch     0 0 0 0 0 | 0 a b c 0 | 0 d e f 0 | 0 0 0 0 0
//   outputs   A B C . . | D E F
//
// Here 3 by 3 taps have the offsets 0 1 2, 5 6 7 and 10 11 12. The dots are computed and dropped.
// With a step of 2, even and odd positions get planes of their own, so that a tap still reads adjacent
// numbers.
#pragma once

#include <functional>

#include "core/convolution.h"
#include "cpu/kernel.h"

namespace fasteinsum::cpu {

using Extents = std::array<int64_t, Convolution::kAxes>;
constexpr int64_t kWinogradFilters = 16;  // that are transformed at once
constexpr int64_t kWinogradPoints = 4 * 4;
constexpr int kLeastDepthwiseTaps = 2, kMostDepthwiseTaps = 9;

struct ConvolutionPlan {
  Convolution node;
  enum Method {
    Direct,
    Unfolded,
    Winograd,  // F(2x2, 3x3) of Lavin and Gray (2016), which takes 16 products for 36
  } method = Direct;
  bool may_pair = false;  // the terms of bfloat16, as they lie in the weights

  Extents block = {}, blocks = {};  // the outputs of one along each axis, and how many there are
  Extents plane_shape = {}, pitch = {};
  // Along each axis, the remainders of the step that some tap has.
  std::array<std::vector<int64_t>, Convolution::kAxes> phases = {};
  int64_t plane = 0, planes = 1;  // the numbers in one, and how many each channel has
  int64_t columns = 0;            // of a plane, up to the last output
  std::vector<int64_t> tap_in_patch = {}, tap_in_weights = {};  // offsets

  // What one item takes. With several groups, it has all their channels.
  int64_t groups_in_item = 1, filters_in_item = 0, channels_at_once = 0;
  int64_t parts = 1;  // of the blocks, for the weights' gradient
  bool has_weights_in_place = false, has_adjacent_weights = false;  // in each filter

  bool is_winograd() const { return method == Winograd; }
  bool is_unfolded() const { return method == Unfolded; }
  bool is_in_pairs() const { return is_unfolded() && may_pair; }
  int64_t outputs() const { return block[0] * block[1] * block[2] * block[3]; }
  int64_t block_count() const { return blocks[0] * blocks[1] * blocks[2] * blocks[3]; }
  // The first with room for more than one number.
  int axis_of_runs() const {
    return plane_shape[0] > 1 ? 0 : plane_shape[1] > 1 ? 1 : plane_shape[2] > 1 ? 2 : 3;
  }
  // As in the gradient of the usual 3 by 3 weights.
  bool has_flipped_squares() const {
    return node.axes[0].tap_stride == -1 && node.axes[1].tap_stride == -3 && !is_half(node.type);
  }
  bool is_short_depthwise() const {
    return !node.is_for_weights && node.input_channels * node.output_channels == 1 &&
           node.output_stride != 1 && node.taps() >= kLeastDepthwiseTaps && node.taps() <= kMostDepthwiseTaps;
  }
  int64_t tiles() const { return block[0] / 2 * (block[1] / 2) * block[2] * block[3]; }
  int64_t terms_at_once() const { return channels_at_once * std::ssize(tap_in_patch); }
};

struct ConvolutionItem {
  Range blocks, groups, filters, channels;  // the last two within a group
  int64_t part;
};

struct ConvolutionJob {
  const Buffer* tensors;
  char* scratch;
  char* partials;  // the weights' gradient from each part
  Watch* watch;
  std::atomic<bool>* is_in_doubt;  // which ends the run
  std::function<bool(ConvolutionItem&)> next;
};

struct ConvolutionLoops {
  int64_t (*scratch_bytes)(const ConvolutionPlan&);
  void (*run)(const ConvolutionPlan&, const ConvolutionJob&);
  void (*merge)(const ConvolutionPlan&, const ConvolutionJob&);
};

ConvolutionLoops convolution_loops(const ConvolutionPlan& plan, Isa isa);

}  // namespace fasteinsum::cpu
