// Tells a profile what a call really did, and tests whether the original ever had to run one.
#pragma once

#include <string>

#include "core/plan.h"

namespace fasteinsum {

struct Notes {
  std::vector<std::shared_ptr<const Plan>> plans;
  int64_t misses = 0;
  std::string fallback;  // why the original ran the call, if it did
};

// Between these two, the functions below write to this thread's notes.
void open_notes();
Notes close_notes();

void note_plan(const std::shared_ptr<const Plan>& plan);
void note_miss();
void note_fallback(std::string_view reason);

// In all threads, since the process began.
int64_t count_fallbacks();

// While a profile is open, every way in has to show it the call.
bool is_profiled();
void set_profiled(bool on);

}  // namespace fasteinsum
