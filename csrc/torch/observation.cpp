#include "torch/observation.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace fasteinsum {
namespace {

py::handle observer;

}  // namespace

void set_observer(py::object observe) { observer = observe.release(); }

at::Tensor observe(std::string_view equation, at::TensorList operands, c10::function_ref<at::Tensor()> call,
                   Original original) {
  const GilHold held;
  // What the call throws goes round Python, which would change its type.
  std::exception_ptr thrown;
  at::Tensor result;
  const py::cpp_function run([&] {
    GilRelease gil;
    gil.release();
    try {
      result = call();
    } catch (const std::exception&) {
      thrown = std::current_exception();
    }
    return result;
  });
  const py::cpp_function run_original([original](const std::vector<at::Tensor>& others) {
    GilRelease gil;
    gil.release();
    return original(others);
  });
  owned(try_calling(observer, equation, operands.vec(), run, run_original));
  if (thrown) std::rethrow_exception(thrown);
  return result;
}

}  // namespace fasteinsum
