// What it takes to stand in for one of ATen's operators.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/library.h>

#include "engine/run.h"
#include "torch/entry.h"

namespace fasteinsum {

// TorchScript would turn a KeyboardInterrupt into a RuntimeError, so there it is raised from Python's own
// loop, once that runs again. Elsewhere this returns false.
bool raise_after_torchscript(python_error& raised);

// What torch would have run, as a function of the operands.
using Original = std::function<at::Tensor(at::TensorList)>;

// Shows an open profile a call that has come through torch's dispatcher, which Python has not seen.
Answer observe(std::string_view equation, at::TensorList operands, c10::function_ref<Answer()> call,
               Original original);

template <class Function>
Answer observed_einsum(std::string_view equation, at::TensorList operands, const Options& options,
                       const Function& original) {
  Tensors tensors(operands.begin(), operands.end());
  const auto call = [&] { return einsum(equation, tensors, options); };
  return is_profiled() ? observe(equation, operands, call, original) : call();
}

// The same for a call whose mistakes torch is to report.
template <class Function>
Answer try_einsum(std::string_view equation, at::TensorList operands, const Options& options,
                  const Function& original) try {
  return observed_einsum(equation, operands, options, original);
} catch (const Mistake&) {
  return std::nullopt;
} catch (python_error& raised) {
  if (!raise_after_torchscript(raised)) throw;
  return std::nullopt;
}

// Taking a kernel out of the dispatcher can make another thread's call fail. So ours are registered the first
// time that they are wanted, and stay. While they are off, each hands its calls to torch's own.
class Overrides {
 public:
  explicit constexpr Overrides(void (*register_in)(torch::Library&)) : register_in_(register_in) {}

  void turn(bool on) {
    // Never destroyed, as the dispatcher may be gone by then.
    if (on && !library_)
      register_in_(
          *(library_ = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__)));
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

// Inference mode skips the autograd keys. A kernel for the CPU key would catch that too, but it makes export
// and compile stop decomposing the operator. Every call passes this key, so any other goes on to its own
// kernel.
template <class Operator, auto Ours, class Signature = typename Operator::schema>
struct BeforeBackend;
template <class Operator, auto Ours, class Result, class... Arguments>
struct BeforeBackend<Operator, Ours, Result(Arguments...)> {
  static Result run(c10::DispatchKeySet keys, Arguments... arguments) {
    keys = after_backend_select(keys);
    return keys.highestPriorityTypeId() == c10::DispatchKey::CPU ? Ours(arguments...)
                                                                 : Operator::redispatch(keys, arguments...);
  }
};

// For an operator that torch makes of others.
template <class Operator, auto Ours>
void take_composite(torch::Library& library, const char* name) {
  using Early = BeforeBackend<Operator, Ours>;
  library.impl(name, c10::DispatchKey::AutogradCPU, TORCH_FN(Ours));
  library.impl(name, c10::DispatchKey::BackendSelect, TORCH_FN(Early::run));
}

// Takes aten::einsum and aten::tensordot in torch's dispatcher, which is how TorchScript, exported programs
// and torch.tensordot reach the engine.
void override_aten(bool on);

// The same for matmul and the operators in products.cpp, on the CPU.
void override_matmul(bool on);

}  // namespace fasteinsum
