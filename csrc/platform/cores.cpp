#include "platform/cores.h"

#if defined(__linux__)
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <utility>
#include <vector>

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

int count_cores() {
  const cpu_set_t cores = usable_cores();
  return std::max(CPU_COUNT(&cores), 1);
}

int count_processors() { return sysconf(_SC_NPROCESSORS_CONF); }

void keep_off_the_callers_core(std::span<std::thread> threads, int& core) {
  if (const int now = sched_getcpu(); now == std::exchange(core, now)) return;
  cpu_set_t cores = usable_cores();
  if (CPU_COUNT(&cores) > 1) CPU_CLR(core, &cores);
  for (std::thread& thread : threads) pthread_setaffinity_np(thread.native_handle(), sizeof cores, &cores);
}
#else
int count_cores() {
#ifdef __APPLE__
  int fast = 0;
  if (size_t size = sizeof fast;
      sysctlbyname("hw.perflevel0.physicalcpu", &fast, &size, nullptr, 0) == 0 && fast > 0)
    return fast;
#endif
  return count_processors();
}

int count_processors() { return std::max<int>(std::thread::hardware_concurrency(), 1); }

void keep_off_the_callers_core(std::span<std::thread>, int&) {}
#endif

namespace {

// Version 2 of cgroups has both numbers in one file, and version 1 has a file for each. Without a quota, the
// first is "max" or -1.
int quota_in(const std::string& folder) {
  double quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::min<double>(std::ceil(quota / period), INT_MAX) : INT_MAX;
}

}  // namespace

// Each line is "number:controllers:path". Every group above ours limits it too.
int read_cores_of_quota(const std::string& root, const std::string& membership) {
  int least = INT_MAX;
  std::ifstream lines(membership);
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    for (size_t end = path.size(); end != path.npos; end = end == 0 ? path.npos : path.rfind('/', end - 1))
      least = std::min(least, quota_in(root + "/" + controllers + path.substr(0, end)));
  }
  return least;
}

int cores_of_quota() {
  static const int kCores = read_cores_of_quota("/sys/fs/cgroup", "/proc/self/cgroup");
  return kCores;
}

}  // namespace fasteinsum::platform
