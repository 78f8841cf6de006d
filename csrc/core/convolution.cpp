#include "core/convolution.h"

#include <numeric>
#include <utility>

namespace fasteinsum {

int64_t Convolution::taps() const {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.taps;
  return count;
}

int64_t Convolution::positions() const {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.outputs;
  return count;
}

std::vector<Convolution> Convolution::backwards() const {
  Convolution mirrored = *this;
  std::swap(mirrored.input_channels, mirrored.output_channels);
  std::swap(mirrored.input_stride, mirrored.output_stride);
  std::swap(mirrored.filter_stride, mirrored.channel_stride);
  std::swap(mirrored.start[kInput], mirrored.start[kOutput]);
  std::vector<Convolution> nodes = {mirrored};
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = axes[a];
    const int64_t common = std::gcd(axis.step, axis.dilation),
                  apart = axis.step / common;  // the taps of one remainder
    for (const Convolution& node : std::exchange(nodes, {})) {
      for (int64_t remainder = 0; remainder < std::min(axis.step, axis.inputs); ++remainder) {
        const auto distance = [&](int64_t tap) { return remainder + axis.padding - tap * axis.dilation; };
        int64_t last = axis.taps - 1;
        while (last >= 0 && distance(last) % axis.step != 0) --last;
        Convolution& part = nodes.emplace_back(node);
        part.axes[a] = {.inputs = axis.outputs,
                        .outputs = ceil_div(axis.inputs - remainder, axis.step),
                        .taps = last < 0 ? 0 : last / apart + 1,
                        .dilation = axis.dilation / common,
                        .padding = -distance(last) / axis.step,
                        .input_stride = axis.output_stride,
                        .output_stride = axis.input_stride * axis.step,
                        .tap_stride = -axis.tap_stride * apart};
        part.start[kOutput] += remainder * axis.input_stride;
        part.start[kWeights] += std::max<int64_t>(last, 0) * axis.tap_stride;
      }
    }
  }
  return nodes;
}

}  // namespace fasteinsum
