// torch's attention as more spellings of ours. Whatever has an infinity or a NaN in it runs again in torch,
// whose answer then depends on its own blocks.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_native_multi_head_attention_ops.h>
#include <ATen/ops/_safe_softmax_ops.h>
#include <ATen/ops/_scaled_dot_product_attention_math_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/matmul_ops.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>

#include "engine/originals.h"
#include "torch/attention/entry.h"
#include "torch/devices/aten.h"
#include "torch/overrides/choice.h"
#include "torch/overrides/dispatcher.h"

namespace fasteinsum {
namespace {

using Mask = const std::optional<at::Tensor>&;
using Composite = at::_ops::scaled_dot_product_attention;
using Flash = at::_ops::_scaled_dot_product_flash_attention_for_cpu;
using FlashBackward = at::_ops::_scaled_dot_product_flash_attention_for_cpu_backward;
using MultiHead = at::_ops::_native_multi_head_attention;

// In cycles of one core. Measured on Zen 5.
constexpr double kOurAttentionCall = 6000, kTorchsBackwardFactor = 2.5;

constexpr int64_t kMostKeysForQuery = 32, kMostOutputsOfOneKey = 1 << 14;

void register_attention(torch::Library& library);
Overrides attentions(register_attention);

bool is_finite(const at::Tensor& tensor) {
  return cpu::exponents_of(scanned(tensor), on_torchs_threads(host_machine())).is_finite;
}

// A call of scaled_dot_product_attention. Its labels are the leading axes, and then the queries' positions,
// the features, the keys and the dot product.
class TorchsAttention {
 public:
  TorchsAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, Mask mask,
                  bool is_causal, std::optional<double> scale, bool may_share_heads)
      : operands({query, key, value}) {
    if (mask && mask->defined()) operands.push_back(*mask);
    if (!has_usual_tensors() || !(scale.value_or(1) > 0) || !bind(may_share_heads)) return;
    options = {
        .scale = scale,
        .causal = is_causal ? expression.rank - 2 : -1,
        .has_backward = c10::GradMode::is_enabled() && ranges::any_of(operands, &at::Tensor::requires_grad)};
    placed_.emplace(Attention(expression, sizes_, *element_of(query.scalar_type()), options));
    if (heads_in_group_ > 1) placed_->node.share_heads(expression.rank - 3, heads_in_group_);
    for (size_t i = 0; i < operands.size(); ++i)
      placed_->place(Attention::Tensor(i), expression.terms[i], operands[i]);
  }

  bool is_valid() const { return placed_.has_value(); }
  bool shares_heads() const { return heads_in_group_ > 1; }
  Attention& node() { return placed_->node; }

  // A new tensor of the output's shape, laid out like the query or else contiguous.
  at::Tensor new_output(bool is_like_query) const {
    const at::IntArrayRef shape = at::IntArrayRef(sizes_).slice(0, expression.rank),
                          strides = operands[0].strides();
    const Element type = placed_->node.type;
    if (!is_like_query) return allocate(shape, contiguous_strides(shape), type, c10::kCPU);
    if (operands[0].is_non_overlapping_and_dense()) return allocate(shape, strides, type, c10::kCPU);
    return allocate(shape, at::infer_dense_strides(shape, strides), type, c10::kCPU);
  }

  // As the output lies, or its first axes.
  void place(Attention::Tensor place, const at::Tensor& tensor) {
    placed_->place(place, first_labels(tensor.dim()), tensor);
  }
  void place_gradient(Attention::Tensor of, const at::Tensor& tensor) {
    placed_->place(Attention::Tensor(int(Attention::kQueryGradient) + of), expression.terms[of], tensor);
  }

  double most_cycles() const {
    if (switches().takes_every_matmul) return INFINITY;
    const int rank = expression.rank;
    // Our backward pass is slow to clear the gradients of keys that no query reaches.
    if (placed_->node.is_backward() && options.causal >= 0 &&
        sizes_[rank] > kMostKeysForQuery * sizes_[rank - 2])
      return 0;
    const double matrices = c10::multiply_integers(at::IntArrayRef(sizes_).slice(0, rank - 2));
    const int64_t keys = options.causal >= 0 ? std::min(sizes_[rank], sizes_[rank - 2]) : sizes_[rank];
    // With one key there is nothing to fuse, so we only save the overhead of a small call.
    if (sizes_[rank] == 1 && matrices * sizes_[rank - 2] * sizes_[rank - 1] > kMostOutputsOfOneKey) return 0;
    const Stack stack = {placed_->node.type, matrices, sizes_[rank - 2], sizes_[rank - 1] + sizes_[rank + 1],
                         keys};
    Effort effort = effort_of(Route::Attention, aten::torchs_blas(), stack);
    if (placed_->node.is_backward()) effort.shared *= kTorchsBackwardFactor;
    // With no stack of its own, the race rules nothing out beforehand.
    return most_cycles_to_win({effort, {stack.type, 0, 1, 1, 1}, kOurAttentionCall, 0}, host_machine());
  }
  bool gains() const {
    const double most = most_cycles();
    return most > 0 && placed_->call().cycles() <= most;
  }

  // Where we skip what a causal mask hides, torch multiplies it by 0 or adds minus infinity. Its fused kernel
  // does so up to the end of a block past the last query. Earlier values show in our result anyway.
  bool hides_only_finite_numbers() const {
    if (options.causal < 0) return true;
    constexpr int64_t kTorchsBlock = 512;
    const at::Tensor &key = operands[Attention::kKey], &value = operands[Attention::kValue];
    const int64_t queries = operands[Attention::kQuery].size(-2),
                  end = std::min(key.size(-2), round_up(queries, kTorchsBlock));
    const bool are_finite = is_finite(operands[Attention::kQuery]) &&
                            is_finite(end == key.size(-2) ? key : key.narrow(-2, 0, end)) &&
                            (end <= queries || is_finite(value.narrow(-2, queries, end - queries)));
    return !declines_if(!are_finite, "an operand is not finite");
  }

  // The result, unless torch has to run the call after all.
  template <class Function>
  Answer run(const at::Tensor& result, const Function& original) const {
    const AttentionCall call = placed_->call(limit_of_patch);
    if (call.cycles() > most_cycles() || !hides_only_finite_numbers()) return std::nullopt;
    const Uninterrupted like_original(true);
    const auto attempt = [&] {
      return with_torchs_errors([&] {
        const bool has_finished = call.run(placed_->tensors, spellings::kProduct, poll_signals);
        const bool is_sure =
            !declines_if(!has_finished,
                         "a score or a result was huge or not finite, so torch ran it again") &&
            !declines_if(may_lack_negative_zero(result), "the signs of its zeros, so torch ran it again");
        return is_sure ? Answer(result) : std::nullopt;
      });
    };
    return observe_if_profiled([&] { return equation(); }, operands, attempt, original);
  }

  std::string equation() const {
    const auto spell_term = [&](const Labels& term) {
      std::string text;
      for (int label : term)
        text += label < expression.rank - 2 ? char('A' + label) : "iejd"[label - expression.rank + 2];
      return text;
    };
    std::string text;
    for (const Labels& term : expression.terms) text += (text.empty() ? "" : ",") + spell_term(term);
    return text + "->" + spell_term(first_labels(expression.rank));
  }

  Tensors operands;
  Expression expression;
  AttentionOptions options;

 private:
  bool has_usual_tensors() const {
    constexpr int kMostAxes = 26;
    const auto is_usual_tensor = [](const at::Tensor& x) {
      return is_plain_on_cpu(x) && x.dim() >= 2 && x.dim() <= kMostAxes && x.numel() > 0 && !x.is_neg();
    };
    const at::ScalarType type = operands[0].scalar_type(), of_mask = operands.back().scalar_type();
    return !switches().aten_on_cpu && ranges::all_of(operands, is_usual_tensor) && at::isFloatingType(type) &&
           operands[1].dtype() == type && operands[2].dtype() == type &&
           (of_mask == type || of_mask == at::kBool || of_mask == at::kFloat) && is_usual(operands) &&
           !declines_if(has_lowered_precision(type), kLoweredPrecision);
  }

  // With one key, torch's last step is a bare product. That gives -0 for a value of -0, or in a hidden row.
  bool may_lack_negative_zero(const at::Tensor& output) const {
    return sizes_[expression.rank] == 1 && !placed_->node.is_backward() &&
           (holds_zero(operands[2], Zero::Negative) || holds_zero(output.select(-1, 0), Zero::Any));
  }

  // False unless the sizes agree. Only the query and the key may broadcast the scores.
  bool bind(bool may_share_heads) {
    const at::Tensor &query = operands[0], &key = operands[1], &value = operands[2];
    const int rank = std::max(query.dim(), key.dim()), position = rank - 2, feature = rank - 1, keys = rank,
              dot = rank + 1;
    expression = {{}, rank, rank + 2};
    sizes_.assign(rank + 2, 1);
    sizes_[position] = query.size(-2), sizes_[dot] = query.size(-1), sizes_[keys] = value.size(-2),
    sizes_[feature] = value.size(-1);
    if (key.size(-1) != sizes_[dot] || key.size(-2) != sizes_[keys]) return false;
    if (may_share_heads) {
      if (std::min({query.dim(), key.dim(), value.dim()}) < 3 || key.size(-3) != value.size(-3) ||
          query.size(-3) % key.size(-3) != 0)
        return false;
      heads_in_group_ = query.size(-3) / key.size(-3);
    }
    const std::array<int, 2> last_labels[] = {
        {position, dot}, {keys, dot}, {keys, feature}, {position, keys}};
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].dim() > rank) return false;
      Labels& term = expression.terms.emplace_back(operands[i].dim());
      std::iota(term.begin(), term.end(), rank - term.size());
      ranges::copy(last_labels[i], term.end() - 2);
      for (int axis = 0; int label : term) {
        const bool is_shared = label == rank - 3 && (i == Attention::kKey || i == Attention::kValue);
        const int64_t size = operands[i].size(axis++) * (is_shared ? heads_in_group_ : 1);
        if (sizes_[label] == 1 && i <= Attention::kKey) sizes_[label] = size;
        if (size != 1 && size != sizes_[label]) return false;
      }
    }
    return true;
  }

  Sizes sizes_;
  int64_t heads_in_group_ = 1;
  std::optional<PlacedAttention> placed_;
};

bool wants_attention() { return attentions.is_on() && !has_rival<Composite, Flash, FlashBackward>(); }

// Among the operators that torch calls where it writes out the scores.
bool unfused_steps_have_rival() {
  using namespace at::_ops;
  return einsum_has_rival() ||
         has_rival<_scaled_dot_product_attention_math, matmul, _safe_softmax, _softmax>();
}

// For a profile's comparison.
auto original_attention(bool is_causal, std::optional<double> scale, bool shares_heads) {
  return [=](at::TensorList given) {
    const std::optional<at::Tensor> mask = given.size() > 3 ? std::optional(given[3]) : std::nullopt;
    return at::native::scaled_dot_product_attention(given[0], given[1], given[2], mask, 0, is_causal, scale,
                                                    shares_heads);
  };
}

// Where torch would write out the scores, it saves copies of its operands and not its output. Programs may
// change either in place before backward. One key is left to torch for the signs of its zeros.
template <class Function>
Answer with_gradients(TorchsAttention& attention, const Function& original) {
  if (attention.shares_heads() || attention.operands[Attention::kKey].size(-2) == 1 ||
      !may_wait_for_python() || !attention.gains() || !attention.hides_only_finite_numbers())
    return std::nullopt;
  const auto attempt = [&]() -> Answer {
    Tensors copies;
    for (at::Tensor operand : attention.operands) {
      const bool is_constant_mask = copies.size() == Attention::kBias && !operand.requires_grad();
      for (int64_t axis = 0; is_constant_mask && axis < operand.dim(); ++axis)
        operand = operand.stride(axis) == 0 ? operand.narrow(axis, 0, 1) : operand;
      // torch widens 16 bits here too. Gradients that start from a rounded output are much less exact.
      const bool is_narrow = at::isReducedFloatingType(operand.scalar_type());
      copies.push_back(is_narrow ? operand.to(at::kFloat) : operand.clone());
    }
    const Uninterrupted like_original(true);
    const at::Tensor output = std::get<0>(call_attention({attention.equation(), copies, attention.options}));
    if (!is_finite(output)) return std::nullopt;
    return output.to(attention.operands[0].scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  };
  return observe_if_profiled([&] { return attention.equation(); }, attention.operands, attempt, original);
}

// Here a mask is still made of bools, and torch has not yet chosen whether to fuse.
Answer try_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, Mask mask,
                     bool is_causal, std::optional<double> scale, bool enable_gqa) {
  const at::Context& settings = at::globalContext();
  if (!wants_attention() || (is_causal && mask) || !settings.userEnabledFlashSDP() ||
      !settings.userEnabledMathSDP())
    return std::nullopt;
  const auto by_torchs_kernel = [&] {
    const StandingAside or_we_would_decide_again;
    return at::native::scaled_dot_product_attention(query, key, value, mask, 0, is_causal, scale, enable_gqa);
  };
  Decision decision;
  const bool may_remember = !mask && !is_profiled() && is_plain_on_cpu(query) && is_plain_on_cpu(key) &&
                            is_plain_on_cpu(value) && !needs_gradient({query, key, value});
  if (may_remember) {
    decision.depend_on(int64_t(at::get_num_threads()) << 3 | is_causal << 2 | enable_gqa << 1 |
                       switches().takes_every_matmul);
    for (const at::Tensor* x : {&query, &key, &value})
      decision.depend_on(int(x->scalar_type()), x->sizes(), x->strides().data());
    if (decision.was_passed_on()) return by_torchs_kernel();
  }
  TorchsAttention attention(query, key, value, mask, is_causal, scale, enable_gqa);
  if (!attention.is_valid()) return std::nullopt;
  const bool torch_fuses = at::native::_fused_sdp_choice_cpp(query, key, value, mask, 0, is_causal, scale,
                                                             enable_gqa) != int64_t(at::SDPBackend::math);
  if (torch_fuses && query.dim() != 4) return std::nullopt;
  // Unfused, a NaN counts even in a key past the last query, which we never read.
  if (!torch_fuses && ((is_causal && key.size(-2) > query.size(-2)) || unfused_steps_have_rival()))
    return std::nullopt;
  if (needs_gradient(attention.operands))
    return torch_fuses ? std::nullopt
                       : with_gradients(attention, original_attention(is_causal, scale, enable_gqa));
  if (attention.most_cycles() > 0) {
    const at::Tensor output = attention.new_output(torch_fuses);
    attention.place(Attention::kOutput, output);
    if (Answer result = attention.run(output, original_attention(is_causal, scale, enable_gqa)))
      return result;
  }
  if (!torch_fuses || is_profiled()) return std::nullopt;
  if (may_remember && !attention.gains()) decision.allow(0);
  return by_torchs_kernel();
}

at::Tensor aten_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, Mask mask,
                          double dropout, bool is_causal, std::optional<double> scale, bool enable_gqa) {
  const Answer result =
      dropout == 0 ? try_attention(query, key, value, mask, is_causal, scale, enable_gqa) : std::nullopt;
  return result ? *result
                : at::native::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale,
                                                           enable_gqa);
}

// Nothing unless torch's own choice could have led to its fused kernel, which checks little itself.
std::optional<TorchsAttention> as_flash(const at::Tensor& query, const at::Tensor& key,
                                        const at::Tensor& value, Mask mask, double dropout, bool is_causal,
                                        std::optional<double> scale) {
  if (dropout != 0 || is_standing_aside() || !wants_attention()) return std::nullopt;
  TorchsAttention attention(query, key, value, mask, is_causal, scale, true);
  const auto suits = [&](const at::Tensor& x) {
    return x.dim() == 4 && x.size(0) == query.size(0) && x.size(3) == query.size(3) && x.stride(3) == 1;
  };
  if (!attention.is_valid() || !suits(query) || !suits(key) || !suits(value)) return std::nullopt;
  if (const at::Tensor& last = attention.operands.back(); last.dim() == 3 || last.dtype() == at::kBool)
    return std::nullopt;
  return attention;
}

const char* flash_equation() { return "ABid,ABjd,ABje->ABie"; }

// Of this shape, with the heads inside the positions.
at::Tensor with_heads_inside(at::IntArrayRef shape, Element type) {
  Sizes swapped = shape.vec();
  std::swap(swapped[1], swapped[2]);
  Sizes strides = contiguous_strides(swapped);
  std::swap(strides[1], strides[2]);
  return allocate(shape, strides, type, c10::kCPU);
}

std::tuple<at::Tensor, at::Tensor> aten_flash(c10::DispatchKeySet keys, const at::Tensor& query,
                                              const at::Tensor& key, const at::Tensor& value, double dropout,
                                              bool is_causal, Mask mask, std::optional<double> scale) {
  if (auto attention = as_flash(query, key, value, mask, dropout, is_causal, scale)) {
    const at::Tensor output = attention->new_output(true),
                     log_sums =
                         with_heads_inside(query.sizes().slice(0, 3), accumulator_of(attention->node().type));
    attention->place(Attention::kOutput, output);
    attention->place(Attention::kLogSum, log_sums);
    if (attention->run(output, original_attention(is_causal, scale, true))) return {output, log_sums};
  }
  const auto torchs = [&] {
    return Flash::redispatch(after_backend_select(keys), query, key, value, dropout, is_causal, mask, scale);
  };
  return pass_on_with_results(attentions.is_on(), flash_equation, torchs, query, key, value);
}

Gradients aten_flash_backward(c10::DispatchKeySet keys, const at::Tensor& cotangent, const at::Tensor& query,
                              const at::Tensor& key, const at::Tensor& value, const at::Tensor& output,
                              const at::Tensor& log_sums, double dropout, bool is_causal, Mask mask,
                              std::optional<double> scale) {
  const auto torchs = [&] {
    return FlashBackward::redispatch(after_backend_select(keys), cotangent, query, key, value, output,
                                     log_sums, dropout, is_causal, mask, scale);
  };
  auto attention =
      cotangent.defined() ? as_flash(query, key, value, mask, dropout, is_causal, scale) : std::nullopt;
  const auto fits = [&](const at::Tensor& x, int axes, Element type) {
    return is_plain_on_cpu(x) && !x.is_neg() && x.sizes() == query.sizes().slice(0, axes) &&
           x.dtype() == scalar_type_of(type);
  };
  if (const Element type = attention ? attention->node().type : Element();
      attention && fits(cotangent, 4, type) && fits(output, 4, type) &&
      fits(log_sums, 3, accumulator_of(type))) {
    attention->place(Attention::kCotangent, cotangent);
    attention->place(Attention::kOutput, output);
    attention->place(Attention::kLogSum, log_sums);
    at::Tensor gradients[3];
    for (const Attention::Tensor of : {Attention::kQuery, Attention::kKey, Attention::kValue})
      attention->place_gradient(of, gradients[of] = with_heads_inside(attention->operands[of].sizes(), type));
    if (attention->run(gradients[0], [&](at::TensorList) { return first_of(torchs()); }))
      return {gradients[0], gradients[1], gradients[2]};
  }
  return pass_on_with_results(attentions.is_on(), flash_equation, torchs, query, key, value);
}

// The fast path of MultiheadAttention and TransformerEncoderLayer, where a mask is true for what it hides.
Answer try_self_attention(const at::Tensor& input, int64_t heads, at::TensorList layers, Mask mask,
                          std::optional<int64_t> mask_type) {
  const at::Tensor &weights = layers[0], &biases = layers[1], &last_weights = layers[2],
                   &last_biases = layers[3];
  const auto is_alike = [&](const at::Tensor& x) {
    return x.defined() && is_plain_on_cpu(x) && x.dtype() == input.dtype();
  };
  if (!is_alike(input) || !ranges::all_of(layers, is_alike) || !input.is_floating_point() ||
      input.dim() != 3 || input.numel() == 0 || !is_usual({input}))
    return std::nullopt;
  const int64_t batch = input.size(0), length = input.size(1), width = input.size(2);
  if (heads < 1 || width % heads != 0 || !weights.sizes().equals({3 * width, width}) ||
      !biases.sizes().equals({3 * width}) || !last_weights.sizes().equals({width, width}) ||
      !last_biases.sizes().equals({width}))
    return std::nullopt;
  std::optional<at::Tensor> seen;
  if (mask) {
    const Sizes shapes[] = {{length, length}, {batch, length}, {batch, heads, length, length}};  // by type
    if (!is_plain_on_cpu(*mask) || !mask_type || *mask_type < 0 || *mask_type > 2 ||
        mask->sizes() != shapes[*mask_type])
      return std::nullopt;
    seen = *mask_type == 1 ? mask->logical_not().view({batch, 1, 1, length}) : mask->logical_not();
  }
  at::Tensor projected =
      allocate({batch * length, 3 * width}, {3 * width, 1}, *element_of(input.scalar_type()), c10::kCPU);
  const at::Tensor all = projected.view({batch, length, 3, heads, width / heads}).permute({2, 0, 3, 1, 4});
  TorchsAttention attention(all[0], all[1], all[2], seen, false, std::nullopt, false);
  if (!attention.is_valid() || !attention.gains()) return std::nullopt;
  at::addmm_out(projected, biases, input.reshape({-1, width}), weights.t());
  attention.node().options.hidden_rows_are_nan = true;
  const at::Tensor output = attention.new_output(true);
  attention.place(Attention::kOutput, output);
  if (!attention.run(output, original_attention(false, std::nullopt, false))) return std::nullopt;
  return at::linear(output.transpose(1, 2).reshape({batch, length, width}), last_weights, last_biases);
}

std::tuple<at::Tensor, at::Tensor> aten_multi_head(c10::DispatchKeySet keys, const at::Tensor& query,
                                                   const at::Tensor& key, const at::Tensor& value,
                                                   int64_t width, int64_t heads, const at::Tensor& weights,
                                                   const at::Tensor& biases, const at::Tensor& last_weights,
                                                   const at::Tensor& last_biases, Mask mask,
                                                   bool needs_weights, bool averages,
                                                   std::optional<int64_t> mask_type) {
  if (attentions.is_on() && !needs_weights && query.is_same(key) && query.is_same(value) &&
      is_plain_on_cpu(query) && query.dim() == 3 && query.size(2) == width && !has_rival<MultiHead>() &&
      !unfused_steps_have_rival()) {
    if (Answer result =
            try_self_attention(query, heads, {weights, biases, last_weights, last_biases}, mask, mask_type))
      return {*result, at::Tensor()};
  }
  return MultiHead::redispatch(after_backend_select(keys), query, key, value, width, heads, weights, biases,
                               last_weights, last_biases, mask, needs_weights, averages, mask_type);
}

void register_attention(torch::Library& library) {
  take_composite<Composite, aten_attention>(library);
  take_kernel<Flash, c10::DispatchKey::BackendSelect, aten_flash>(library);
  take_kernel<FlashBackward, c10::DispatchKey::BackendSelect, aten_flash_backward>(library);
  take_kernel<MultiHead, c10::DispatchKey::BackendSelect, aten_multi_head>(library);
}

}  // namespace

void override_attention(bool on) { attentions.turn(on); }

}  // namespace fasteinsum
