#include "cpu/refinements/windows.h"

#include "cpu/convolution_task.h"
#include "cpu/costs.h"

namespace fasteinsum::cpu {
namespace {

constexpr double kLeastProductsInWindows = 1 << 23;  // beside which looking and planning cost little

constexpr double kScale = 0.85;  // from the price of a convolution to those of the other kernels

constexpr double kWeightPasses = 2;  // its short runs of weights come from memory at half the rate

struct Windows {
  Convolution node;
  Side image;
};

// A tap is a summed dimension of 3 that moves through the image as a kept one does.
std::optional<Convolution> convolution_of(const Step& step, Side image) {
  const Side weights = Side(1 - image);
  std::vector<Dim> positions, filters, sums;
  for (const Dim& dim : step.dims) {
    if (dim.is_batch()) return std::nullopt;
    (dim.is_summed() ? sums : dim.in(image) ? positions : filters).push_back(dim);
  }
  ranges::stable_sort(positions, std::less(), [&](const Dim& dim) { return dim.distance(image); });
  if (filters.size() != 1 || positions.size() < 2 || positions.size() > Convolution::kAxes)
    return std::nullopt;

  Convolution node = {};
  for (size_t a = 0; a < positions.size(); ++a) {
    const Dim& along = positions[a];
    Convolution::Axis& axis = node.axes[a] = {.inputs = along.size,
                                              .outputs = along.size,
                                              .input_stride = along.stride[image],
                                              .output_stride = along.stride[kResult]};
    if (a >= 2) continue;
    // With the channels last, they and the first taps have merged into one dimension.
    const auto sum = ranges::find_if(sums, [&](const Dim& dim) {
      return dim.size % 3 == 0 && dim.size / 3 * dim.stride[image] == along.stride[image];
    });
    if (sum == sums.end()) return std::nullopt;
    sum->size /= 3;
    axis.inputs += 2;
    axis.taps = 3;
    axis.tap_stride = sum->size * sum->stride[weights];
    if (sum->size == 1) sums.erase(sum);
  }
  if (sums.size() != 1) return std::nullopt;
  node.type = step.element[kResult];
  node.groups = 1;
  node.input_channels = sums[0].size;
  node.input_stride = sums[0].stride[image];
  node.channel_stride = sums[0].stride[weights];
  node.output_channels = filters[0].size;
  node.output_stride = filters[0].stride[kResult];
  node.filter_stride = filters[0].stride[weights];
  return node;
}

std::optional<Windows> find_windows(const Step& step) {
  const Element type = step.element[kResult];
  if (step.dims.size() < 5 || step.unary || step.semiring != Semiring::Plain || step.scaled ||
      step.has_addend || !step.repeats.once() || is_integer(type) || is_complex(type) ||
      type == Element::Bool || step.element[kLeft] != type || step.element[kRight] != type ||
      volume(step.dims) < kLeastProductsInWindows)
    return std::nullopt;
  for (const Side image : {kLeft, kRight}) {
    if (const auto node = convolution_of(step, image)) return Windows{*node, image};
  }
  return std::nullopt;
}

class WindowsTask final : public Task {
 public:
  WindowsTask(std::unique_ptr<const Task> direct, const Windows& windows, const Machine& machine)
      : direct_(std::move(direct)), windows_(windows), convolution_(windows.node, machine, true) {
    cycles = convolution_.cycles;
    memory = {direct_->memory.intermediates, std::max(direct_->memory.scratch, convolution_.memory.scratch)};
  }

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override {
    const Buffer tensors[Convolution::kTensors] = {operands[windows_.image], operands[1 - windows_.image],
                                                   result};
    if (convolution_.method() != ConvolutionPlan::Winograd ||
        weights_suit_winograd(windows_.node, tensors[Convolution::kWeights].data)) {
      const platform::FloatState before = platform::float_state();
      Findings findings;
      convolution_.run(tensors, result, {.watch = context.watch, .findings = &findings});
      platform::set_float_state(before);  // lanes that are dropped raise faults too
      if (!findings.overflow) return;
    }
    direct_->run(operands, result, context);
  }
  StepReport report() const override { return convolution_.report(); }

 private:
  const std::unique_ptr<const Task> direct_;
  const Windows windows_;
  const ConvolutionTask convolution_;
};

}  // namespace

double price_as_convolution(const Step& step, const Machine& machine) {
  const std::optional<Windows> windows = find_windows(step);
  if (!windows) return INFINITY;
  const ConvolutionTask task(windows->node, machine, true);
  if (task.method() == ConvolutionPlan::Direct || task.memory.scratch > machine.most_scratch) return INFINITY;
  return kScale * task.cycles + kWeightPasses * step.bytes(Side(1 - windows->image)) * cost::kMemoryByte;
}

std::unique_ptr<const Task> as_convolution(std::unique_ptr<const Task> direct, const Step& step,
                                           const Machine& machine) {
  return std::make_unique<WindowsTask>(std::move(direct), *find_windows(step), machine);
}

}  // namespace fasteinsum::cpu
