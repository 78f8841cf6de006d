#include "core/convolution.h"

#include <numeric>
#include <utility>

namespace fasteinsum {
namespace {

// How many nodes from the first on differ only in where they start, by even steps.
size_t count_alike(std::span<const Convolution> nodes) {
  const auto step = [&](size_t i, Convolution::Tensor tensor) {
    return nodes[i].start[tensor] - nodes[i - 1].start[tensor];
  };
  size_t count = 1;
  while (count < nodes.size() && nodes[count].axes == nodes[0].axes &&
         step(count, Convolution::kWeights) == step(1, Convolution::kWeights) &&
         step(count, Convolution::kOutput) == step(1, Convolution::kOutput))
    ++count;
  return count;
}

std::vector<Convolution> with_remainders_as_filters(std::span<const Convolution> rest) {
  using enum Convolution::Tensor;
  std::vector<Convolution> nodes;
  for (int64_t alike; !rest.empty(); rest = rest.subspan(alike)) {
    const Convolution& first = rest[0];
    alike = count_alike(rest);
    if (first.groups > 1 || alike <= first.output_channels) {
      nodes.insert(nodes.end(), rest.begin(), rest.begin() + alike);
      continue;
    }
    for (int64_t channel = 0; channel < first.output_channels; ++channel) {
      Convolution& node = nodes.emplace_back(first);
      node.start[kWeights] += channel * first.filter_stride;
      node.start[kOutput] += channel * first.output_stride;
      node.start[kBias] += channel;
      node.output_channels = alike;
      node.filter_stride = rest[1].start[kWeights] - first.start[kWeights];
      node.output_stride = rest[1].start[kOutput] - first.start[kOutput];
      node.bias_stride = 0;
    }
  }
  return nodes;
}

}  // namespace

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
  for (int a = kAxes - 1; a >= 0; --a) {
    const Axis& axis = axes[a];
    const int64_t common = std::gcd(axis.step, axis.dilation);
    const int64_t apart = axis.step / common;  // the taps of one remainder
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
  return with_remainders_as_filters(nodes);
}

}  // namespace fasteinsum
