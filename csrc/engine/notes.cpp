#include "engine/notes.h"

#include <atomic>
#include <utility>

#include "engine/caches.h"

namespace fasteinsum {
namespace {

std::atomic<void*> current_observer = nullptr;
std::atomic<int64_t> fallbacks = 0;
thread_local std::optional<Notes> own_notes;

bool takes_notes() { return is_profiled() && own_notes; }

}  // namespace

void open_notes() { own_notes.emplace(); }
Notes close_notes() { return std::exchange(own_notes, std::nullopt).value_or(Notes()); }

void note_kernels(const Program& program) {
  if (!takes_notes()) return;
  std::vector<std::string> names;
  program.list_kernels(names);
  for (std::string& name : names) {
    if (!ranges::count(own_notes->kernels, name)) own_notes->kernels.push_back(std::move(name));
  }
}

void note_call(const Plan& plan, const Spelling& spelling) {
  const bool is_first = !plan.has_run.load(std::memory_order_relaxed) && !plan.has_run.exchange(true);
  (is_first ? caches().misses : caches().hits).fetch_add(1, std::memory_order_relaxed);
  if (!takes_notes()) return;
  own_notes->misses += is_first;
  if (plan.is_view()) own_notes->kernels.push_back("view");
  if (spelling.is_part) return;
  own_notes->has_run = true;
  own_notes->fallback.clear();  // the original has handed the call back
}

void note_fallback(std::string_view reason) {
  fallbacks.fetch_add(1, std::memory_order_relaxed);
  if (takes_notes() && own_notes->fallback.empty()) own_notes->fallback = reason;
}

int64_t count_fallbacks() { return fallbacks; }
void* observer() { return current_observer.load(std::memory_order_relaxed); }
void set_observer(void* function) { current_observer = function; }

}  // namespace fasteinsum
