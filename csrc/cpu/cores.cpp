#include "cpu/cores.h"

#ifdef __linux__
#include <dlfcn.h>
#include <link.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "core/ranges.h"

namespace fasteinsum::cpu {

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
  return ranges::any_of(names, [](const char* name) { return std::getenv(name) != nullptr; });
}

}  // namespace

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

int count_usable_cores() {
  const cpu_set_t cores = usable_cores();
  return std::max(CPU_COUNT(&cores), 1);
}
#else
int count_usable_cores() { return std::max<int>(std::thread::hardware_concurrency(), 1); }
#endif

}  // namespace fasteinsum::cpu
