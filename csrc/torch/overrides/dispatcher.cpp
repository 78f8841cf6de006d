#include "torch/overrides/dispatcher.h"

#include <ATen/Parallel.h>
#include <pybind11/stl.h>
#include <torch/csrc/jit/frontend/source_range.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/utils/pybind.h>

#include "python/observer.h"

namespace fasteinsum {

bool may_wait_for_python() { return PyGILState_GetThisThreadState() && !at::in_parallel_region(); }

Answer observe(std::string_view equation, at::TensorList operands, c10::function_ref<Answer()> call,
               Original original) {
  const GilHold held;
  Answer result;
  const auto run = [&] {
    {
      GilRelease gil;
      gil.release();
      result = call();
    }
    return py::cast(result);
  };
  const py::cpp_function run_original([original](const py::args& others) {
    const auto tensors = others.cast<std::vector<at::Tensor>>();
    GilRelease gil;
    gil.release();
    return original(tensors);
  });
  observe("torch", equation, py::cast(operands.vec()), run, run_original);
  return result;
}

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
