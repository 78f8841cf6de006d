// A convolution as one node: the product of weights and a view of windows, with zeros outside the input.
//
//   output[n, g, o, p] = bias[g, o] + sum over c, t of
//       weights[g, o, c, t] * input[n, g, c, p * step + t * dilation - padding]
#pragma once

#include <array>
#include <vector>

#include "core/dims.h"
#include "core/element.h"

namespace fasteinsum {

struct Convolution {
  enum Tensor { kInput, kWeights, kOutput, kBias, kTensors };
  // The images of a batch are an axis too, with one tap.
  struct Axis {
    int64_t inputs = 1, outputs = 1, taps = 1;
    int64_t step = 1, dilation = 1, padding = 0;
    int64_t input_stride = 0, output_stride = 0, tap_stride = 0;

    bool operator==(const Axis&) const = default;
  };
  static constexpr int kAxes = 4;

  Element type;
  std::array<Axis, kAxes> axes;                     // innermost first
  int64_t groups, input_channels, output_channels;  // the last two of each group
  // The input and the output have one axis for the channels of all groups.
  int64_t input_stride, output_stride;
  int64_t group_stride, filter_stride, channel_stride;  // of the weights
  std::array<int64_t, kTensors> start = {};             // in elements
  bool has_bias = false;
  int64_t bias_stride = 1;  // or 0
  // Then the node writes the weights' gradient in their place, and reads the cotangent in the output's.
  bool is_for_weights = false;

  int64_t taps() const;
  int64_t positions() const;  // of the output

  // The nodes that go from the output back to the input, as a gradient or a transposed convolution does. Each
  // has the weights flipped, and writes the positions that leave one remainder of the step. Where there are
  // more remainders than channels, a node has one channel, and several remainders as its filters.
  std::vector<Convolution> backwards() const;
};

}  // namespace fasteinsum
