// Gives up and takes Python's lock, and calls Python, in ways that are safe while the process exits.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <thread>

namespace py = pybind11;

namespace fasteinsum {

// A daemon thread that wants the GIL after Python has begun to exit is ended with pthread_exit. That unwinds
// its stack, and aborts the process at the first destructor. So it stays here instead, as from Python 3.14
// on.
template <class Action>
__attribute__((noinline)) void unless_exiting(const Action& action) {
  struct Stay {
    bool is_unwinding = true;
    ~Stay() {
      while (is_unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } stay;
  action();
  stay.is_unwinding = false;
}

// Holds the GIL until release() is called, and again once it is destroyed.
class GilRelease {
 public:
  GilRelease() = default;
  GilRelease(const GilRelease&) = delete;
  ~GilRelease() {
    if (state_) unless_exiting([&] { PyEval_RestoreThread(state_); });
  }
  void release() {
    if (!state_) state_ = PyEval_SaveThread();
  }

 private:
  PyThreadState* state_ = nullptr;
};

class GilHold {
 public:
  GilHold() {
    unless_exiting([&] { state_ = PyGILState_Ensure(); });
  }
  GilHold(const GilHold&) = delete;
  ~GilHold() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// Throws the exception that Python has set, in the form that the binding's library can carry. Each binding
// defines it.
[[noreturn]] void throw_python_error();

inline py::object owned(void* reference) {
  if (!reference) throw_python_error();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(reference));
}

// Null if the function raised.
template <class... Arguments>
PyObject* try_calling(py::handle function, const Arguments&... arguments) {
  const py::tuple packed = py::make_tuple(arguments...);
  PyObject* result = nullptr;
  unless_exiting([&] { result = PyObject_CallObject(function.ptr(), packed.ptr()); });
  return result;
}

}  // namespace fasteinsum
