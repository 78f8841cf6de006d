// Threads of our own, for programs in which torch's are not the ones at work.
#pragma once

#include <cstdint>

namespace fasteinsum::platform {

// Calls work(begin, end, context) on disjoint ranges that cover [0, workers), at the same time.
using Pool = void (*)(int workers, void (*work)(int64_t, int64_t, void*), void* context);

// A Pool that shares the cores with other libraries' threads. The caller takes whatever work no thread has
// begun, so it never waits for one that is not running, and idle threads sleep almost at once.
void run_on_own_threads(int workers, void (*work)(int64_t, int64_t, void*), void* context);

// The same for a program in which another pool wants the cores next: the threads sleep as soon as they are
// done.
void run_and_sleep(int workers, void (*work)(int64_t, int64_t, void*), void* context);

// Runs on a pool such as OpenMP's, whose threads are at hand, but which waits for every one of them. Once one
// has held up a call, because it had no core, the calls go to our own threads for a while. Under a CPU quota
// they always do, since those threads spin.
void run_unless_stalled(Pool team, int workers, void (*work)(int64_t, int64_t, void*), void* context);

// At once, since another library is about to need their cores.
void let_own_threads_sleep();

}  // namespace fasteinsum::platform
