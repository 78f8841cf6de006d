#include "engine/notes.h"

#include <atomic>
#include <utility>

namespace fasteinsum {
namespace {

// A call that runs in a million slices would otherwise keep as many references.
constexpr size_t kMostPlansNoted = 256;

std::atomic<bool> profiled = false;
std::atomic<int64_t> fallbacks = 0;
thread_local std::optional<Notes> own_notes;

bool takes_notes() { return is_profiled() && own_notes; }

}  // namespace

void open_notes() { own_notes.emplace(); }
Notes close_notes() { return std::exchange(own_notes, std::nullopt).value_or(Notes()); }

void note_plan(const std::shared_ptr<const Plan>& plan) {
  if (!takes_notes()) return;
  own_notes->fallback.clear();  // the original has handed the call back
  if (own_notes->plans.size() < kMostPlansNoted) own_notes->plans.push_back(plan);
}

void note_miss() {
  if (takes_notes()) ++own_notes->misses;
}

void note_fallback(std::string_view reason) {
  fallbacks.fetch_add(1, std::memory_order_relaxed);
  if (takes_notes() && own_notes->fallback.empty()) own_notes->fallback = reason;
}

int64_t count_fallbacks() { return fallbacks; }
bool is_profiled() { return profiled.load(std::memory_order_relaxed); }
void set_profiled(bool on) { profiled = on; }

}  // namespace fasteinsum
