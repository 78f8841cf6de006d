// Looks after one long run: lets Ctrl-C end it, and counts its progress.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>

namespace fasteinsum {

using Progress = std::atomic<int64_t>;  // the cycles of the work that is done, by the cost model

class Watch {
 public:
  // `poll` throws to end the run. The `progress` may be null.
  Watch(void (*poll)(), Progress* progress) : poll_(poll), progress_(progress) {}

  // Any thread may ask, but only the one that made the watch polls. Kernels then return with their work
  // undone.
  bool should_stop() {
    if (!is_stopped_ && std::this_thread::get_id() == owner_) poll();
    return is_stopped_;
  }
  void throw_if_stopped() const {
    if (is_stopped_) std::rethrow_exception(reason_);
  }
  void advance(double cycles) const {
    if (progress_) *progress_ += int64_t(cycles);
  }

 private:
  void poll() try { poll_(); } catch (const std::exception&) {
    reason_ = std::current_exception();
    is_stopped_ = true;
  }

  void (*poll_)();
  Progress* progress_;
  const std::thread::id owner_ = std::this_thread::get_id();
  std::atomic<bool> is_stopped_ = false;
  std::exception_ptr reason_;
};

}  // namespace fasteinsum
