#include "python/signals.h"

#include <chrono>
#include <utility>

#include "python/gil.h"

namespace fasteinsum {
namespace {

thread_local bool is_uninterrupted = false;

}  // namespace

Uninterrupted::Uninterrupted(bool applies)
    : is_outermost_(applies && !std::exchange(is_uninterrupted, true)) {}

Uninterrupted::~Uninterrupted() {
  if (is_outermost_) is_uninterrupted = false;
}

bool Uninterrupted::is_on() { return is_uninterrupted; }

void poll_signals() {
  if (is_uninterrupted) return;
  // Taking the GIL can mean a wait of 5 ms.
  constexpr std::chrono::milliseconds kInterval(100);
  thread_local std::chrono::steady_clock::time_point next;
  const auto now = std::chrono::steady_clock::now();
  if (now < next) return;
  next = now + kInterval;
  const GilHold held;
  if (PyErr_CheckSignals() != 0) throw_python_error();
}

}  // namespace fasteinsum
