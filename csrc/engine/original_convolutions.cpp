// The rows of engine/originals.h for torch's convolutions.
#include "engine/host.h"
#include "engine/originals.h"

namespace fasteinsum {
namespace {

// Cycles for each of these things.
struct ConvolutionRates {
  double call;
  double vector;      // of products, along the channels that are written
  double image_byte;  // of the input and the output
  double weight_byte;
  double reordered_byte = 0;  // more, for images that do not have their channels last
  double group = 0;           // if there are several
  double unfolded = 0;        // each element of the windows, which are written out
};

// Fitted to 5,000 random calls on Zen 5 with torch 2.16, and then lowered by a seventh.
// clang-format off
constexpr ConvolutionRates kOneDnn =           {.call = 110000, .vector = 0.8,  .image_byte = 0.03, .weight_byte = 0.6, .reordered_byte = 0.42};
constexpr ConvolutionRates kOneDnnHalves =     {.call = 110000, .vector = 0.42, .image_byte = 0.03, .weight_byte = 1.2, .reordered_byte = 1};
constexpr ConvolutionRates kOneDnnDepthwise =  {.call = 110000, .vector = 1.4,  .image_byte = 0.05, .weight_byte = 0.6, .reordered_byte = 0.26};
constexpr ConvolutionRates kOneDnnHalfDepthwise = {.call = 110000, .vector = 1.4, .image_byte = 0.08, .weight_byte = 3, .reordered_byte = 1};
constexpr ConvolutionRates kUnfolding =        {.call = 23000,  .vector = 0.85, .image_byte = 0.08, .weight_byte = 0.3, .group = 28000, .unfolded = 3.6};
constexpr ConvolutionRates kAmdUnfolding =     {.call = 23000,  .vector = 1.2,  .image_byte = 0.15, .weight_byte = 0.65, .group = 28000, .unfolded = 3.6};
constexpr ConvolutionRates kUnfoldingHalves =  {.call = 23000,  .vector = 8,    .image_byte = 1.2,  .weight_byte = 2,   .group = 25000, .unfolded = 3.6};
// clang-format on
constexpr double kFaultedWeightByte = 2;  // oneDNN reorders the weights into a new block on each call
constexpr double kLoneSum = 3;            // cycles for each vector of a sum that waits for itself
constexpr double kPairedVector = 0.3;     // in large layers, with instructions for bfloat16
// Estimates: for a matrix unit, and for Arm, where torch's libraries have not been measured.
constexpr double kShareOfUnit = 0.2, kShareOnArm = 0.4;

}  // namespace

Effort effort_of_convolution(const Convolution& node, bool goes_backwards, bool by_one_dnn,
                             bool has_channels_last, Blas blas) {
  const bool is_depthwise = node.groups > 1 && node.input_channels * node.output_channels == 1;
  const bool is_narrow = is_half(node.type);
  const ConvolutionRates& rates = !by_one_dnn    ? (is_narrow            ? kUnfoldingHalves
                                                    : is_held_back(blas) ? kAmdUnfolding
                                                                         : kUnfolding)
                                  : is_depthwise ? (is_narrow ? kOneDnnHalfDepthwise : kOneDnnDepthwise)
                                  : is_narrow    ? kOneDnnHalves
                                                 : kOneDnn;
  const int64_t lanes = host_machine().geometry().lanes(node.type);
  const auto [read, written] = goes_backwards ? std::pair(node.output_channels, node.input_channels)
                                              : std::pair(node.input_channels, node.output_channels);
  // Without channels last, oneDNN's independent sums lie along one axis of one image. Too few wait for each
  // other.
  const double longest_side = std::max({node.axes[0].outputs, node.axes[1].outputs, node.axes[2].outputs});
  const bool may_wait = &rates == &kOneDnn && !has_channels_last && !goes_backwards && !node.is_for_weights;
  const bool is_in_pairs =
      &rates == &kOneDnnHalves && node.type == Element::BF16 && host_machine().pairs_bfloat16;
  const double vector =
      is_in_pairs ? kPairedVector : std::max(rates.vector, may_wait * kLoneSum / longest_side);
  double inputs = 1, taps_inside = 1;
  for (const Convolution::Axis& axis : node.axes) {
    inputs *= axis.inputs;
    taps_inside *= std::min(axis.taps, axis.inputs);
  }
  const double groups = node.groups, positions = node.positions(), item = bytes_of(node.type);
  const double vectors = !by_one_dnn    ? groups * read * written / lanes
                         : is_depthwise ? ceil_div(node.groups, lanes)
                                        : groups * read * ceil_div(written, lanes);
  const platform::Features& has = platform::features();
  const double share =
      !has.has_avx2 && has.vendor != platform::Vendor::Intel && has.vendor != platform::Vendor::Amd
          ? kShareOnArm
      : is_narrow && has.has_matrix_unit ? kShareOfUnit
                                         : 1;
  const double image_bytes =
      groups * (inputs * node.input_channels + positions * node.output_channels) * item;
  const double weight_bytes = groups * read * written * node.taps() * item;
  const bool faults = by_one_dnn && !has_channels_last && weight_bytes >= kMappedBytes;
  // With one position, BLAS reads the weights where they lie.
  const double weight_byte = !by_one_dnn && !is_narrow && positions == 1
                                 ? rates.image_byte
                                 : rates.weight_byte + faults * kFaultedWeightByte;
  return {rates.call,
          positions * taps_inside * vectors * vector * share +
              image_bytes * (rates.image_byte + !has_channels_last * rates.reordered_byte) +
              weight_bytes * weight_byte + (groups > 1) * groups * rates.group +
              (node.taps() > 1) * positions * node.taps() * groups * node.input_channels * rates.unfolded};
}

}  // namespace fasteinsum
