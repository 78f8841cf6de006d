#include "torch/dispatcher.h"

#include <torch/csrc/jit/frontend/source_range.h>
#include <torch/csrc/jit/runtime/interpreter.h>

namespace fasteinsum {
namespace {

thread_local bool stands_aside = false;

}  // namespace

bool stand_aside(bool on) { return std::exchange(stands_aside, on); }
bool is_standing_aside() { return stands_aside; }

bool raise_after_torchscript(python_error& raised) {
  if (torch::jit::currentCallstack().empty()) return false;
  const auto restore = [](void* pending) {
    const std::unique_ptr<python_error> error(static_cast<python_error*>(pending));
    error->restore();
    return -1;
  };
  Py_AddPendingCall(restore, new python_error(std::move(raised)));
  return true;
}

}  // namespace fasteinsum
