#include "platform/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#ifdef __linux__
#include <dlfcn.h>
#include <link.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "platform/system.h"

namespace fasteinsum::platform {

#ifdef __linux__
namespace {

// Wheels bring their own copies of OpenMP, under names of their own, and keep their symbols local.
std::vector<std::string> loaded_openmp_libraries() {
  std::vector<std::string> files;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* found) {
        for (const char* stem : {"/libgomp", "/libomp", "/libiomp"}) {
          if (std::strstr(library->dlpi_name, stem))
            static_cast<std::vector<std::string>*>(found)->push_back(library->dlpi_name);
        }
        return 0;
      },
      &files);
  return files;
}

void add_places(void* openmp, cpu_set_t& cores) {
  const auto count_places = reinterpret_cast<int (*)()>(dlsym(openmp, "omp_get_num_places"));
  const auto count_cores = reinterpret_cast<int (*)(int)>(dlsym(openmp, "omp_get_place_num_procs"));
  const auto list_cores = reinterpret_cast<void (*)(int, int*)>(dlsym(openmp, "omp_get_place_proc_ids"));
  if (!count_places || !count_cores || !list_cores) return;
  for (int place = 0; place < count_places(); ++place) {
    std::vector<int> numbers(count_cores(place));
    list_cores(place, numbers.data());
    for (int number : numbers) CPU_SET(number, &cores);
  }
}

bool openmp_binds_threads() {
  const auto names = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"};
  return std::any_of(names.begin(), names.end(),
                     [](const char* name) { return std::getenv(name) != nullptr; });
}

// Once OpenMP has bound the calling thread to one core, only its list of places still knows the others.
cpu_set_t usable_cores() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  sched_getaffinity(0, sizeof cores, &cores);
  static const bool kIsBound = openmp_binds_threads();
  if (!kIsBound) return cores;
  for (const std::string& file : loaded_openmp_libraries()) {
    void* openmp = dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (!openmp) continue;
    add_places(openmp, cores);
    dlclose(openmp);
  }
  return cores;
}

}  // namespace

int count_usable_cores() {
  const cpu_set_t cores = usable_cores();
  return std::max(CPU_COUNT(&cores), 1);
}
#else
int count_usable_cores() { return std::max<int>(std::thread::hardware_concurrency(), 1); }
#endif

namespace {

// Long enough to bridge the Python between two calls, and short against a BLAS call that wants the core.
constexpr std::chrono::microseconds kSpin(150);

// Waking a thread that has a core takes a tenth of this. A single stall is often no more than the start of a
// team.
constexpr std::chrono::microseconds kLeastStall(500);
// How many times as long as it waited a caller keeps away, which bounds the loss to the inverse of that.
constexpr int kAvoidance = 50;
constexpr std::chrono::seconds kLongestAvoidance(1);

// Returns false if the time ran out first.
template <class Condition>
bool spin_until(const Condition& is_met) {
  for (const auto end = std::chrono::steady_clock::now() + kSpin; !is_met();) {
    if (std::chrono::steady_clock::now() > end) return false;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  return true;
}

class Team {
 public:
  void run(int workers, void (*work)(int64_t, int64_t, void*), void* context) {
    const std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) return work(0, workers, context);  // another call has the threads
    hire(workers - 1);
    keep_off_the_callers_core();
    work_ = work;
    context_ = context;
    unfinished_ = workers;
    unclaimed_ = workers - 1;
    if (sleepers_ > 0) {
      const std::lock_guard lock(mutex_);
      for (int i = 1; i < workers; ++i) wake_.notify_one();
    }
    perform(0);
    help();
    while (!spin_until([&] { return unfinished_ == 0; })) std::this_thread::yield();
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  void hire(size_t count) {
    if (threads_.size() >= count) return;
    sigset_t all, before;  // signals are for the program's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const auto start = [](void* team) -> void* {
      static_cast<Team*>(team)->serve();
      return nullptr;
    };
    for (pthread_t thread; threads_.size() < count && pthread_create(&thread, nullptr, start, this) == 0;)
      threads_.push_back(thread);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    callers_core_ = -1;
  }

  // While another library's threads spin, no core looks idle, and Linux wakes ours where the caller runs.
  void keep_off_the_callers_core() {
#ifdef __linux__
    const int core = sched_getcpu();
    if (core == std::exchange(callers_core_, core)) return;
    cpu_set_t cores = usable_cores();
    if (CPU_COUNT(&cores) > 1) CPU_CLR(core, &cores);
    for (pthread_t thread : threads_) pthread_setaffinity_np(thread, sizeof cores, &cores);
#endif
  }

  void serve() {
    const auto has_work = [&] { return unclaimed_ > 0; };
    for (;; help()) {
      if (spin_until(has_work)) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, has_work);
      --sleepers_;
    }
  }

  void help() {
    for (int worker = unclaimed_; worker > 0;) {
      if (unclaimed_.compare_exchange_weak(worker, worker - 1)) {
        perform(worker);
        worker = unclaimed_;
      }
    }
  }

  void perform(int worker) {
    try {
      work_(worker, worker + 1, context_);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
    --unfinished_;
  }

  std::mutex turn_, mutex_;
  std::condition_variable wake_;
  std::vector<pthread_t> threads_;
  int callers_core_ = -1;
  void (*work_)(int64_t, int64_t, void*) = nullptr;
  void* context_ = nullptr;
  std::exception_ptr failure_;
  std::atomic<int> unclaimed_ = 0, unfinished_ = 0, sleepers_ = 0;
};

// Never destroyed, since its threads outlive every static object. A forked child has none of them.
Team* team = new Team;
[[maybe_unused]] const bool kHasForkHandler = (on_fork(nullptr, nullptr, [] { team = new Team; }), true);

}  // namespace

void run_on_own_threads(int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  team->run(workers, work, context);
}

void run_unless_stalled(Pool theirs, int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point avoided_until;  // each calling thread has a team of its own
  thread_local int stalls_in_a_row = 0;
  const Clock::time_point start = Clock::now();
  if (start < avoided_until) return run_on_own_threads(workers, work, context);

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
