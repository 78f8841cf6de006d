// What it takes to stand in for one of ATen's operators.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/library.h>

#include "engine/run.h"
#include "torch/autograd/stages.h"
#include "torch/entry.h"
#include "torch/overrides/rivals.h"

namespace fasteinsum {

// TorchScript would turn a KeyboardInterrupt into a RuntimeError, so there it is raised from Python's own
// loop, once that runs again. Elsewhere this returns false.
bool raise_after_torchscript(python_error& raised);

// False in a thread of an extension's own or of torch's pool, for which the GIL's owner may be waiting.
bool may_wait_for_python();

// Whatever is unusual stays with torch, and so does whatever it might refuse.
inline bool is_usual(at::TensorList operands) {
  return !is_standing_aside() && !obstacle_to_call(operands) && !is_transformed(operands) &&
         !autocast_is_on(c10::kCPU);
}

// What torch would have run, as a function of the operands.
using Original = std::function<at::Tensor(at::TensorList)>;

// Of a convolution or an attention. One that is not wanted is undefined.
using Gradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// That is defined.
template <class... Results>
at::Tensor first_of(const std::tuple<Results...>& results) {
  at::Tensor first;
  std::apply([&](const auto&... each) { return ((first = each).defined() || ...); }, results);
  return first;
}

// Shows an open profile a call that has come through torch's dispatcher, which Python has not seen.
Answer observe(std::string_view equation, at::TensorList operands, c10::function_ref<Answer()> call,
               Original original);

template <class Spell, class Attempt, class Function>
Answer observe_if_profiled(const Spell& equation, at::TensorList operands, const Attempt& attempt,
                           const Function& original) {
  return is_profiled() && may_wait_for_python() ? observe(equation(), operands, attempt, original)
                                                : attempt();
}

// Has torch run a call that we do not take. An open profile shows it, with the reason.
template <class Spell, class Function, class... Operands>
at::Tensor pass_on(bool is_patched, const Spell& equation, const Function& torchs,
                   const Operands&... operands) {
  if (!is_profiled() || !is_patched || !would_open_notes() || !may_wait_for_python() ||
      !(is_plain_on_cpu(operands) && ...))
    return torchs();
  const char* const reason = take_reason_to_decline();
  const auto call = [&]() -> Answer {
    note_passing_on(is_usual({operands...}) ? reason : "autocast, a hook or a transform");
    return torchs();
  };
  return *observe(equation(), {operands...}, call, nullptr);
}

// The same for a tuple of results. The profile sees the first, and for a backward pass the forward operands.
template <class Spell, class Function, class... Operands>
auto pass_on_with_results(bool is_patched, const Spell& equation, const Function& torchs,
                          const Operands&... operands) {
  decltype(torchs()) results;
  pass_on(is_patched, equation, [&] { return first_of(results = torchs()); }, operands...);
  return results;
}

template <class Function>
Answer observed_einsum(std::string_view equation, at::TensorList operands, const Options& options,
                       const Function& original) {
  Tensors tensors(operands.begin(), operands.end());
  const auto call = [&] { return einsum(equation, tensors, options); };
  return observe_if_profiled([&] { return equation; }, operands, call, original);
}

// The same for a call whose mistakes torch is to report.
template <class Function>
Answer try_einsum(std::string_view equation, at::TensorList operands, const Options& options,
                  const Function& original) try {
  const bool may_ask_python = !options.expression || operands.size() > 2 || limit_of_patch != kNoLimit;
  if (may_ask_python && !may_wait_for_python()) return std::nullopt;
  return observed_einsum(equation, operands, options, original);
} catch (const Mistake&) {
  note_fallback("a call that the engine could not plan");
  return std::nullopt;
} catch (python_error& raised) {
  if (!raise_after_torchscript(raised)) throw;
  return std::nullopt;
}

// Taking a kernel out of the dispatcher can make another thread's call fail. So ours are registered the first
// time that they are wanted, and stay. While they are off, each hands its calls to torch's own.
class Overrides {
 public:
  // It is called at each patch, as a rival that was in the way may have gone.
  explicit constexpr Overrides(void (*register_in)(torch::Library&)) : register_in_(register_in) {}

  void turn(bool on) {
    // Never destroyed, as the dispatcher may be gone by then.
    if (on && !library_)
      library_ = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    if (on) register_in_(*library_);
    is_on_ = on;
  }
  bool is_on() const { return is_on_.load(std::memory_order_relaxed); }

 private:
  void (*register_in_)(torch::Library&);
  torch::Library* library_ = nullptr;
  std::atomic<bool> is_on_ = false;
};

inline c10::DispatchKeySet after_backend_select(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

// Registers our kernel once, but never over another library's.
template <class Operator, c10::DispatchKey Key, auto Ours>
void take_kernel(torch::Library& library) {
  static bool is_taken = false;
  if (is_taken || watch_on<Operator>().would_hide_one(Key)) return;
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;  // of "overriding a previously registered kernel"
  const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  const std::string overload = Operator::overload_name;
  library.impl((Operator::name + (overload.empty() ? "" : "." + overload)).c_str(), Key, TORCH_FN(Ours));
  is_taken = true;
}

// Takes the place of the kernel with which torch makes an operator of others. One for any further key would
// change how export and the compilers decompose it, and would come before another library's.
template <class Operator, auto Ours>
void take_composite(torch::Library& library) {
  take_kernel<Operator, c10::DispatchKey::CompositeImplicitAutograd, Ours>(library);
}

// Takes aten::einsum and aten::tensordot in torch's dispatcher, which is how TorchScript, exported programs
// and torch.tensordot reach the engine.
void override_aten(bool on);

// The same for matmul and the operators in products.cpp, on the CPU.
void override_matmul(bool on);
void override_attention(bool on);
void override_convolutions(bool on);

}  // namespace fasteinsum
