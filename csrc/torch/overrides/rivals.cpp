#include "torch/overrides/rivals.h"

#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/einsum_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/sum_ops.h>

#include <cstring>
#include <span>
#include <sstream>

#include "core/containers.h"

namespace fasteinsum {
namespace {

constexpr c10::DispatchKey kWatchedKeys[] = {c10::DispatchKey::AutogradCPU, c10::DispatchKey::CPU};

// Older releases have no public way to an operator's table. An explicit instantiation may name a private
// member.
const c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& handle);
template <auto Member>
struct EntryOf {
  friend const c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& handle) {
    return (handle.*Member)->op;
  }
};
template struct EntryOf<&c10::OperatorHandle::operatorDef_>;

// A line of the table reads "CPU: registered at FILE:LINE [kernel]".
bool lists_rival(const std::string& table, std::span<const c10::DispatchKey> keys) {
  const auto is_watched = [&](std::string_view line) {
    return ranges::any_of(keys, [&](c10::DispatchKey key) {
      return line.starts_with(std::string(c10::toString(key)) + ": registered at");
    });
  };
  const auto is_torchs_or_ours = [](std::string_view line) {
    constexpr std::string_view kFolders[] = {"aten/src/ATen/", "torch/csrc/autograd/", "torch/overrides/"};
    return ranges::any_of(kFolders, [&](std::string_view folder) { return line.find(folder) != line.npos; });
  };
  std::istringstream lines(table);
  for (std::string line; std::getline(lines, line);) {
    if (is_watched(line) && !is_torchs_or_ours(line)) return true;
  }
  return false;
}

}  // namespace

RivalWatch::RivalWatch(const char* name, const char* overload)
    : operator_(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload)) {
  for (size_t i = 0; i < kernels_.size(); ++i)
    kernels_[i] = &entry_of(operator_).lookup(c10::DispatchKeySet(kWatchedKeys[i]));
}

// This takes no lock, and neither does the dispatcher when it reads the table for a call.
bool RivalWatch::sees_one() {
  uint64_t hash = 0;
  for (const c10::KernelFunction* kernel : kernels_) {
    uint64_t words[sizeof *kernel / sizeof hash];
    std::memcpy(words, static_cast<const void*>(kernel), sizeof words);
    for (uint64_t word : words) hash = std::rotl(hash, 7) + word;
  }
  uint64_t examined = examined_.load(std::memory_order_relaxed);
  if (examined >> 1 != (hash << 1) >> 1)
    examined_ = examined = hash << 1 | lists_rival(operator_.dumpComputedTable(), kWatchedKeys);
  return examined & 1;
}

bool RivalWatch::would_hide_one(c10::DispatchKey key) {
  return c10::isAliasDispatchKey(key) ? sees_one() : lists_rival(operator_.dumpComputedTable(), {&key, 1});
}

bool einsum_has_rival() {
  namespace op = at::_ops;
  return has_rival<op::einsum, op::bmm, op::mul_Tensor, op::sum_dim_IntList>();
}

}  // namespace fasteinsum
