#include "python/observer.h"

#include "engine/run.h"

namespace fasteinsum {

void observe(const char* library, std::string_view equation, py::handle operands,
             const std::function<py::object()>& run, py::handle original) {
  const py::handle show = static_cast<PyObject*>(observer());
  if (!show) return void(run());  // the profile has just been closed
  // What the call throws goes round Python, which would change its type.
  std::exception_ptr thrown;
  const py::cpp_function run_for_python([&]() -> py::object {
    try {
      return run();
    } catch (const std::exception&) {
      thrown = std::current_exception();
      return py::none();
    }
  });
  owned(try_calling(show, library, equation, operands, run_for_python, original));
  if (thrown) std::rethrow_exception(thrown);
}

}  // namespace fasteinsum
