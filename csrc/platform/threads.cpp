#include "platform/threads.h"

#ifndef _WIN32
#include <signal.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "platform/cores.h"
#include "platform/system.h"

namespace fasteinsum::platform {
namespace {

// Long enough to bridge the Python between two calls, and short against a BLAS call that wants the core.
constexpr std::chrono::microseconds kSpin(150);

// Waking a thread that has a core takes a tenth of this. A single stall is often no more than the start of a
// team.
constexpr std::chrono::microseconds kLeastStall(500);
// How many times as long as it waited a caller keeps away, which bounds the loss to the inverse of that.
constexpr int kAvoidance = 50;
constexpr std::chrono::seconds kLongestAvoidance(1);

// For this long after two callers have met, a team leaves half of its cores to the program's own threads.
constexpr std::chrono::milliseconds kCrowding(10);

// Returns false if the time ran out first.
template <class Condition>
bool spin_until(const Condition& is_met) {
  if (is_throttled()) return is_met();
  for (const auto end = std::chrono::steady_clock::now() + kSpin; !is_met();) {
    if (std::chrono::steady_clock::now() > end) return false;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  return true;
}

// Signals are for the program's threads. A new thread inherits what is blocked.
class WithoutSignals {
#ifndef _WIN32
 public:
  WithoutSignals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~WithoutSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
#endif
};

// Where one thread finds its share. It gets the same one in every call, so its data is still in its cache.
// The seats form a binary tree, in which each thread wakes the two below it.
struct alignas(64) Seat {
  std::atomic<bool> has_share = false, is_asleep = false;
  std::atomic<Seat*> below[2] = {};
  std::mutex mutex;
  std::condition_variable bell;

  bool claim() { return has_share && has_share.exchange(false); }

  void wake_those_below() const {
    for (Seat* seat : {below[0].load(), below[1].load()}) {
      if (!seat || !seat->has_share || !seat->is_asleep) continue;
      const std::lock_guard lock(seat->mutex);
      seat->bell.notify_one();
    }
  }

  void wait_for_share(const std::atomic<bool>& spins) {
    spin_until([&] { return has_share || !spins; });
    if (has_share) return;
    std::unique_lock lock(mutex);
    is_asleep = true;
    bell.wait(lock, [&] { return has_share.load(); });
    is_asleep = false;
  }
};

class Team {
 public:
  void run(int shares, void (*work)(int64_t, int64_t, void*), void* context, bool spins) {
    const std::unique_lock turn(turn_, std::try_to_lock);
    const auto now = std::chrono::steady_clock::now();
    if (!turn) crowded_until_ = now + kCrowding;  // another call has the threads
    const int workers = !turn ? 1 : now < crowded_until_.load() ? shares / 2 : shares;
    if (workers <= 1) return work(0, shares, context);
    hire(workers);
    keep_off_the_callers_core(threads_, callers_core_);
    spins_ = spins;
    work_ = work;
    context_ = context;
    shares_ = shares;
    unfinished_ = workers_ = workers;
    // From the last, so that a thread which sees its share sees those below it.
    for (int worker = workers - 1; worker > 0; --worker) seats_[worker].has_share = true;
    seats_[0].wake_those_below();
    perform(0);
    for (int worker = 1; worker < workers; ++worker) {
      if (!seats_[worker].claim()) continue;  // or else its thread has no core
      seats_[worker].wake_those_below();
      perform(worker);
    }
    const auto is_finished = [&] { return unfinished_ == 0; };
    if (!spin_until(is_finished)) {
      std::unique_lock lock(mutex_);
      is_waiting_ = true;
      finished_.wait(lock, is_finished);
      is_waiting_ = false;
    }
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  void stop_spinning() {
    if (spins_) spins_ = false;
  }

 private:
  void hire(size_t workers) {
    while (seats_.size() < workers) {
      const int worker = seats_.size();
      Seat& seat = seats_.emplace_back();
      if (worker == 0) continue;  // the caller's
      seats_[(worker - 1) / 2].below[(worker - 1) % 2] = &seat;
      callers_core_ = -1;
      [[maybe_unused]] const WithoutSignals blocked;
      try {
        threads_.emplace_back([this, &seat, worker] { serve(seat, worker); });
      } catch (const std::system_error&) {
        // The system has no more threads, so the caller will take this seat's shares.
      }
    }
  }

  void serve(Seat& seat, int worker) {
    for (;;) {
      seat.wait_for_share(spins_);
      seat.wake_those_below();
      if (seat.claim()) perform(worker);
    }
  }

  void perform(int worker) {
    try {
      work_(worker * shares_ / workers_, (worker + 1) * shares_ / workers_, context_);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
    if (--unfinished_ > 0 || !is_waiting_) return;
    const std::lock_guard lock(mutex_);
    finished_.notify_one();
  }

  std::mutex turn_, mutex_;
  std::condition_variable finished_;
  std::deque<Seat> seats_;
  std::vector<std::thread> threads_;
  int callers_core_ = -1, shares_ = 0, workers_ = 0;
  std::atomic<std::chrono::steady_clock::time_point> crowded_until_ = {};
  void (*work_)(int64_t, int64_t, void*) = nullptr;
  void* context_ = nullptr;
  std::exception_ptr failure_;
  std::atomic<int> unfinished_ = 0;
  std::atomic<bool> is_waiting_ = false;
  std::atomic<bool> spins_ = true;  // whether a thread that is done waits a moment for the next call
};

// Never destroyed, since its threads outlive every static object. A forked child has none of them.
Team* team = new Team;
[[maybe_unused]] const bool kHasForkHandler = (on_fork(nullptr, nullptr, [] { team = new Team; }), true);

}  // namespace

void run_on_own_threads(int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  team->run(workers, work, context, true);
}

void run_and_sleep(int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  team->run(workers, work, context, false);
}

void let_own_threads_sleep() { team->stop_spinning(); }

void run_unless_stalled(Pool theirs, int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point avoided_until;  // each calling thread has a team of its own
  thread_local int stalls_in_a_row = 0;
  const Clock::time_point start = Clock::now();
  if (start < avoided_until || is_throttled()) return run_on_own_threads(workers, work, context);

  std::atomic<Clock::rep> longest = 0;
  auto timed = [&](int64_t begin, int64_t end) {
    const Clock::time_point began = Clock::now();
    work(begin, end, context);
    const Clock::rep took = (Clock::now() - began).count();
    for (Clock::rep seen = longest; took > seen && !longest.compare_exchange_weak(seen, took);) continue;
  };
  theirs(
      workers, [](int64_t begin, int64_t end, void* f) { (*static_cast<decltype(timed)*>(f))(begin, end); },
      &timed);

  const Clock::time_point now = Clock::now();
  const Clock::duration working(longest), waited = now - start - working;
  stalls_in_a_row = waited > std::max<Clock::duration>(kLeastStall, working / 2) ? stalls_in_a_row + 1 : 0;
  if (stalls_in_a_row > 1)
    avoided_until = now + std::min<Clock::duration>(kAvoidance * waited, kLongestAvoidance);
}

}  // namespace fasteinsum::platform
