// Finds out whether another library has a kernel on the CPU for an operator that we would skip.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

namespace fasteinsum {

// The dispatcher announces no new kernel, and is slow to say whose one is. So each call only compares the
// bytes of the operator's table with those that were last examined.
class RivalWatch {
 public:
  RivalWatch(const char* name, const char* overload);
  bool sees_one();
  // Whether a kernel of ours for this key would take the place of one.
  bool would_hide_one(c10::DispatchKey key);

 private:
  c10::OperatorHandle operator_;
  std::array<const c10::KernelFunction*, 2> kernels_;  // with autograd, and below it
  std::atomic<uint64_t> examined_ = 0;                 // a hash of them, with the answer as its lowest bit
};

template <class Operator>
RivalWatch& watch_on() {
  static RivalWatch* const watch = new RivalWatch(Operator::name, Operator::overload_name);
  return *watch;
}

template <class... Operators>
bool has_rival() {
  return (watch_on<Operators>().sees_one() || ...);
}

inline constexpr char kRival[] = "another library's kernel for one of torch's operators";

// For the operators that torch.einsum would call.
bool einsum_has_rival();

}  // namespace fasteinsum
