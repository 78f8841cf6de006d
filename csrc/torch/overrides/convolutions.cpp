// torch's convolutions and their gradients, below autograd. Whatever leaves a doubt, such as a sum that is
// not finite, runs again in torch.
#include <ATen/Context.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/_convolution_ops.h>
#include <ATen/ops/_slow_conv2d_backward_ops.h>
#include <ATen/ops/_slow_conv2d_forward_ops.h>
#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <ATen/ops/mkldnn_convolution_ops.h>
#include <ATen/ops/slow_conv3d_forward_ops.h>
#include <ATen/ops/slow_conv_dilated2d_ops.h>
#include <ATen/ops/slow_conv_dilated3d_ops.h>
#include <ATen/ops/slow_conv_transpose2d_ops.h>
#include <ATen/ops/slow_conv_transpose3d_ops.h>

#include "cpu/convolution_task.h"
#include "engine/convolution.h"
#include "engine/originals.h"

#include "torch/devices/aten.h"
#include "torch/overrides/dispatcher.h"

namespace fasteinsum {
namespace {

using Convolve = at::_ops::_convolution;
using ConvolveBackward = at::_ops::convolution_backward;
using Backend = at::native::ConvBackend;

constexpr double kOurConvolutionCall = 24000, kPlanningOfNode = 30000;  // cycles, measured on Zen 5
constexpr double kLeastWork = 1 << 14;  // elements of the input, times those of the weights
constexpr int64_t kMostTaps = 1 << 14, kMostPhases = 1 << 10, kMostReach = 1 << 20;  // of all axes together

void register_convolutions(torch::Library& library);
Overrides convolutions(register_convolutions);

struct Sliding {
  c10::SymIntArrayRef step, padding, dilation;
  bool is_transposed;
  c10::SymIntArrayRef output_padding;
  c10::SymInt groups;
};

// A call that torch would not refuse. A transposed one is the gradient of a plain one, from its output to its
// input.
class TorchsConvolution {
 public:
  TorchsConvolution(const at::Tensor& input, const at::Tensor& weights, const std::optional<at::Tensor>& bias,
                    const Sliding& sliding)
      : input_(input), weights_(weights), sliding_(sliding), bias_(bias.value_or(at::Tensor())) {
    is_valid = convolutions.is_on() && has_usual_tensors() && !is_tiny() && find_shape() && find_backend() &&
               !has_rival<Convolve, ConvolveBackward, at::_ops::convolution>() && !backend_has_rival();
  }

  bool fits_output(const at::Tensor& tensor) const {
    return is_like_input(tensor) && tensor.sizes() == output_shape_;
  }

  Answer output() const {
    const at::Tensor bias = bias_.defined() ? bias_.contiguous() : bias_;
    const auto original = [sliding = sliding_, bias](at::TensorList two) {
      return at::_ops::convolution::call(two[0], two[1], bias, sliding.step, sliding.padding,
                                         sliding.dilation, sliding.is_transposed, sliding.output_padding,
                                         sliding.groups);
    };
    return observed([&] { return convolve(input_, output_shape_, sliding_.is_transposed, bias); }, original);
  }

  template <class Attempt, class Function>
  Answer observed(const Attempt& attempt, const Function& original) const {
    return observe_if_profiled([&] { return equation(); }, {input_, weights_}, attempt, original);
  }

  Answer input_gradient(const at::Tensor& cotangent) const {
    return convolve(cotangent, input_.sizes(), !sliding_.is_transposed, {});
  }

  Answer weights_gradient(const at::Tensor& cotangent) const {
    const at::Tensor &image = sliding_.is_transposed ? cotangent : input_,
                     &map = sliding_.is_transposed ? input_ : cotangent;
    const Sizes strides = strides_of(weights_.sizes());
    Convolution node = node_for(image.sizes(), image.strides(), map.sizes(), map.strides(), strides);
    node.is_for_weights = true;
    const SharedPlan plan = plan_if_gaining(node, false, false);
    if (!plan) return std::nullopt;
    const at::Tensor gradient = allocate(weights_.sizes(), strides, node.type, c10::kCPU);
    return run(*plan, {image, gradient, map}) ? Answer(gradient) : std::nullopt;
  }

  std::string equation() const {
    const std::string positions = std::string("xyz", std::clamp<int64_t>(input_.dim() - 2, 0, 3)),
                      taps = std::string("ijk", std::clamp<int64_t>(input_.dim() - 2, 0, 3)),
                      group = groups_ > 1 ? "g" : "";
    return "n" + group + "c" + positions + taps + "," + group + (sliding_.is_transposed ? "co" : "oc") +
           taps + "->n" + group + "o" + positions;
  }

  bool is_valid;

 private:
  bool is_like_input(const at::Tensor& tensor) const {
    return is_plain_on_cpu(tensor) && tensor.dtype() == input_.dtype() && !tensor.is_neg() &&
           tensor.numel() > 0;
  }

  bool has_usual_tensors() const {
    return !switches().aten_on_cpu && is_like_input(input_) && is_like_input(weights_) &&
           input_.is_floating_point() && (!bias_.defined() || is_like_input(bias_)) && input_.dim() >= 3 &&
           input_.dim() <= 5 && weights_.dim() == input_.dim() && is_usual({input_, weights_}) &&
           !declines_if(lowers_convolutions(input_.scalar_type()), kLoweredPrecision);
  }

  // Then even deciding would show in the time. Each further image or group costs torch much more.
  bool is_tiny() const {
    return !switches().takes_every_matmul && input_.size(0) == 1 && sliding_.groups == 1 &&
           double(input_.numel()) * weights_.numel() < kLeastWork;
  }

  static bool lowers_convolutions(at::ScalarType type) {
    const auto precision =
        at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::CONV);
    return type == at::kFloat &&
           (precision == at::Float32Precision::BF16 || precision == at::Float32Precision::TF32);
  }

  // One number may stand for all axes.
  static int64_t along(c10::SymIntArrayRef numbers, int64_t axis) {
    return numbers[numbers.size() == 1 ? 0 : axis - 2].expect_int();
  }

  bool find_shape() {
    const Sliding& w = sliding_;
    for (const c10::SymIntArrayRef numbers : {w.step, w.padding, w.dilation, w.output_padding}) {
      const auto is_in_range = [](const c10::SymInt& x) {
        return x.maybe_as_int().value_or(-1) >= 0 && x.expect_int() <= kMostReach;
      };
      if ((numbers.size() != 1 && std::ssize(numbers) != input_.dim() - 2) ||
          !ranges::all_of(numbers, is_in_range))
        return false;
    }
    groups_ = w.groups.maybe_as_int().value_or(0);
    if (groups_ < 1 || weights_.size(0) % groups_ != 0 ||
        input_.size(1) != (w.is_transposed ? weights_.size(0) : weights_.size(1) * groups_))
      return false;
    output_shape_ = {input_.size(0), w.is_transposed ? weights_.size(1) * groups_ : weights_.size(0)};
    int64_t taps = 1, phases = 1, window = 1;
    for (int64_t axis = 2; axis < input_.dim(); ++axis) {
      const int64_t step = along(w.step, axis), dilation = along(w.dilation, axis),
                    padding = along(w.padding, axis), extra = along(w.output_padding, axis);
      if (step < 1 || dilation < 1 || extra >= (w.is_transposed ? step : 1) ||
          (taps *= weights_.size(axis)) > kMostTaps || (phases *= step) > kMostPhases)
        return false;
      const int64_t reach = (weights_.size(axis) - 1) * dilation + 1, size = input_.size(axis);
      if ((window *= reach) > kMostReach || (!w.is_transposed && size + 2 * padding < reach)) return false;
      if (output_shape_.emplace_back(w.is_transposed ? (size - 1) * step + reach + extra - 2 * padding
                                                     : (size + 2 * padding - reach) / step + 1) < 1)
        return false;
    }
    double elements = 1;
    for (const int64_t size : output_shape_) elements *= size;
    return elements < 0x1p40 && (!bias_.defined() || bias_.sizes().equals({output_shape_[1]}));
  }

  // torch's choice decides what the call would cost, and how its results lie in memory.
  bool find_backend() {
    const Sliding& w = sliding_;
    // On one axis, torch would copy the input just to look at its shape.
    const at::Tensor input =
        input_.dim() == 3 && !input_.is_contiguous() ? input_.new_empty(input_.sizes()) : input_;
    backend_ = at::native::select_conv_backend(input, weights_, bias_, w.step, w.padding, w.dilation,
                                               w.is_transposed, w.output_padding, w.groups, std::nullopt);
    if (!is_one_dnn() && (backend_ < Backend::Slow2d || backend_ > Backend::SlowTranspose3d)) return false;
    // torch adds an axis, after which an axis of one element can make either tensor pass for channels last.
    if (input_.dim() == 3) {
      const auto has_channels_last = [](const at::Tensor& tensor) {
        return (tensor.size(1) == 1 || tensor.size(2) == 1) && tensor.is_contiguous() &&
               tensor.unsqueeze(2).suggest_memory_format() != at::MemoryFormat::Contiguous;
      };
      return weights_.is_contiguous() && !has_channels_last(input_) && !has_channels_last(weights_);
    }
    format_ = at::native::_determine_backend_memory_format(input_, weights_, backend_);
    // Without oneDNN, torch joins the groups' results by rules of cat's own.
    return format_ == at::MemoryFormat::Contiguous || groups_ == 1 || is_one_dnn();
  }
  bool backend_has_rival() const {
    using namespace at::_ops;
    return is_one_dnn() ? has_rival<mkldnn_convolution>()
                        : has_rival<_slow_conv2d_forward, _slow_conv2d_backward_output_mask,
                                    slow_conv3d_forward, slow_conv_dilated2d, slow_conv_dilated3d,
                                    slow_conv_transpose2d, slow_conv_transpose3d>();
  }
  bool is_one_dnn() const { return backend_ == Backend::Mkldnn || backend_ == Backend::MkldnnTranspose; }

  Sizes strides_of(at::IntArrayRef shape) const {
    if (format_ == at::MemoryFormat::Contiguous) return fasteinsum::contiguous_strides(shape);
    const auto strides = shape.size() == 4 ? c10::get_channels_last_strides_2d(shape)
                                           : c10::get_channels_last_strides_3d(shape);
    return {strides.begin(), strides.end()};
  }

  // The plain convolution, from the image to the map of features.
  Convolution node_for(at::IntArrayRef image, at::IntArrayRef image_strides, at::IntArrayRef map,
                       at::IntArrayRef map_strides, at::IntArrayRef of_weights) const {
    const int64_t filters = weights_.size(0) / groups_;
    Convolution node = {*element_of(input_.scalar_type()),
                        {},
                        groups_,
                        weights_.size(1),
                        filters,
                        image_strides[1],
                        map_strides[1],
                        filters * of_weights[0],
                        of_weights[0],
                        of_weights[1]};
    for (int64_t axis = 2; axis < input_.dim(); ++axis) {
      node.axes[input_.dim() - 1 - axis] = {image[axis],
                                            map[axis],
                                            weights_.size(axis),
                                            along(sliding_.step, axis),
                                            along(sliding_.dilation, axis),
                                            along(sliding_.padding, axis),
                                            image_strides[axis],
                                            map_strides[axis],
                                            of_weights[axis]};
    }
    node.axes.back() = {.inputs = image[0],
                        .outputs = image[0],
                        .input_stride = image_strides[0],
                        .output_stride = map_strides[0]};
    return node;
  }

  // Through the weights, in either direction.
  Answer convolve(const at::Tensor& from, at::IntArrayRef shape, bool goes_backwards,
                  const at::Tensor& bias) const {
    const Sizes strides = strides_of(shape);
    Convolution node = goes_backwards
                           ? node_for(shape, strides, from.sizes(), from.strides(), weights_.strides())
                           : node_for(from.sizes(), from.strides(), shape, strides, weights_.strides());
    // With just one term, BLAS keeps a -0.
    if (!is_one_dnn() && !goes_backwards && node.input_channels * node.taps() == 1) return std::nullopt;
    node.has_bias = bias.defined();
    check_storage(weights_);
    const SharedPlan plan = plan_if_gaining(
        node, goes_backwards,
        cpu::weights_suit_winograd(node, static_cast<const char*>(weights_.const_data_ptr())));
    // torch keeps a -0 where its sums start from the bias.
    if (!plan || declines_if(node.has_bias && holds_zero(bias, Zero::Negative), "a bias of -0"))
      return std::nullopt;
    const at::Tensor result = allocate(shape, strides, node.type, c10::kCPU);
    return run(*plan, {from, weights_, result, bias}) ? Answer(result) : std::nullopt;
  }

  SharedPlan plan_if_gaining(const Convolution& node, bool goes_backwards, bool may_be_winograd) const {
    cpu::Machine machine = on_torchs_threads(host_machine());
    machine.keep_to(limit_of_patch);
    const bool has_channels_last = format_ != at::MemoryFormat::Contiguous;
    const Effort effort =
        effort_of_convolution(node, goes_backwards, is_one_dnn(), has_channels_last, aten::torchs_blas());
    const double most =
        switches().takes_every_matmul
            ? INFINITY
            : most_cycles_to_win({effort, {node.type, 0, 1, 1, 1}, kOurConvolutionCall, 0}, machine);
    // A plan that is then refused would show in a short call.
    const double least = goes_backwards ? 0 : cpu::least_cycles_of(node, machine);
    if (most <= least + kPlanningOfNode * (1 + (goes_backwards ? node.backwards().size() : 1)))
      return nullptr;
    const SharedPlan plan = plan_convolution(node, goes_backwards, machine, may_be_winograd);
    return plan->program->cycles() <= most && plan->program->footprint().total() <= machine.most_scratch
               ? plan
               : nullptr;
  }

  static bool run(const Plan& plan, at::TensorList tensors) {
    Buffer buffers[Convolution::kTensors];
    for (size_t i = 0; i < tensors.size() && tensors[i].defined(); ++i)
      buffers[i] = scanned(tensors[i]).buffer;
    const Uninterrupted like_original(true);
    const bool is_finite =
        with_torchs_errors([&] { return run_at({plan, buffers, {}, nullptr, poll_signals}, {}); });
    if (is_finite) note_call(plan, spellings::kProduct);
    return !declines_if(!is_finite, "a sum was not finite, or weights were pruned, so torch ran it again");
  }

  const at::Tensor &input_, &weights_;
  const Sliding sliding_;
  const at::Tensor bias_;
  int64_t groups_ = 1;
  Sizes output_shape_;
  Backend backend_ = {};
  at::MemoryFormat format_ = at::MemoryFormat::Contiguous;
};

at::Tensor aten_convolution(c10::DispatchKeySet keys, const at::Tensor& input, const at::Tensor& weights,
                            const std::optional<at::Tensor>& bias, c10::SymIntArrayRef step,
                            c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation, bool is_transposed,
                            c10::SymIntArrayRef output_padding, c10::SymInt groups, bool benchmark,
                            bool deterministic, bool uses_cudnn, bool allows_tf32) {
  const TorchsConvolution call(input, weights, bias,
                               {step, padding, dilation, is_transposed, output_padding, groups});
  if (const Answer result = call.is_valid ? call.output() : std::nullopt) return *result;
  return pass_on(
      convolutions.is_on(), [&] { return call.equation(); },
      [&] {
        return Convolve::redispatch(after_backend_select(keys), input, weights, bias, step, padding, dilation,
                                    is_transposed, output_padding, groups, benchmark, deterministic,
                                    uses_cudnn, allows_tf32);
      },
      input, weights);
}

// torch computes whichever gradients we would not gain on.
Gradients aten_convolution_backward(c10::DispatchKeySet keys, const at::Tensor& cotangent,
                                    const at::Tensor& input, const at::Tensor& weights,
                                    at::OptionalSymIntArrayRef bias_shape, c10::SymIntArrayRef step,
                                    c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                                    bool is_transposed, c10::SymIntArrayRef output_padding,
                                    c10::SymInt groups, std::array<bool, 3> wanted) {
  const TorchsConvolution call(input, weights, std::nullopt,
                               {step, padding, dilation, is_transposed, output_padding, groups});
  const auto torchs = [&](std::array<bool, 3> asked) {
    return ConvolveBackward::redispatch(after_backend_select(keys), cotangent, input, weights, bias_shape,
                                        step, padding, dilation, is_transposed, output_padding, groups,
                                        asked);
  };
  Gradients gradients;
  const auto attempt = [&]() -> Answer {
    Answer ours[3];
    if (wanted[0]) ours[0] = call.input_gradient(cotangent);
    if (wanted[1]) ours[1] = call.weights_gradient(cotangent);
    if (!ours[0] && !ours[1]) return std::nullopt;
    at::DimVector summed = {0, 2, 3, 4};
    summed.resize(input.dim() - 1);
    if (wanted[2] && (wanted[1] ? ours[1] : ours[0])) ours[2] = cotangent.sum(summed);
    const std::array<bool, 3> rest = {wanted[0] && !ours[0], wanted[1] && !ours[1], wanted[2] && !ours[2]};
    if (rest[0] || rest[1]) note_kernel(rest[0] ? "torch for the input" : "torch for the weights");
    const auto [of_input, of_weights, of_bias] = ranges::count(rest, true) > 0 ? torchs(rest) : Gradients();
    gradients = {ours[0].value_or(of_input), ours[1].value_or(of_weights), ours[2].value_or(of_bias)};
    return first_of(gradients);
  };
  if (call.is_valid && call.fits_output(cotangent) &&
      call.observed(attempt, [&](at::TensorList) { return first_of(torchs(wanted)); }))
    return gradients;
  return pass_on_with_results(
      convolutions.is_on(), [&] { return call.equation(); }, [&] { return torchs(wanted); }, input, weights);
}

void register_convolutions(torch::Library& library) {
  take_kernel<Convolve, c10::DispatchKey::BackendSelect, aten_convolution>(library);
  take_kernel<ConvolveBackward, c10::DispatchKey::BackendSelect, aten_convolution_backward>(library);
}

}  // namespace

void override_convolutions(bool on) { convolutions.turn(on); }

}  // namespace fasteinsum
