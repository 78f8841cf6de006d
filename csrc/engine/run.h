// Runs a program that takes addresses, and finds the memory for its intermediates.
#pragma once

#include <string>

#include "core/plan.h"
#include "engine/spellings.h"

namespace fasteinsum {

// Below this, releasing the GIL costs more than it frees.
constexpr double kCyclesOfLongWork = 5e4;

// What one run of a plan's program works on.
struct Run {
  const Plan& plan;
  const Buffer* operands;
  Buffer result;
  const Scaling* scaling;  // which may be null
  void (*poll)();          // which may throw to end the run
  // These two are for a sparse call, whose plan serves many counts of entries.
  const int64_t* label_sizes = nullptr;
  std::span<const int64_t> result_sizes = plan.sizes;
  bool may_excuse_underflow = true;  // which takes all the factors that are to come
};

// False if a step may have left the range of its dtype, so that the result cannot be trusted.
[[nodiscard]] bool run_at(const Run& run, std::span<const Operand> operands);

// The same with intermediates that the caller keeps, for a program that takes no addresses and so checks
// none.
void run_with(Workspace& workspace, const Run& run);

// From now on, this thread's runs count their work there. It may be null.
void count_progress_in(Progress* progress);

// While on, the products that we stand in for are the original's own in this thread. Returns the old setting.
bool stand_aside(bool on);
bool is_standing_aside();

struct StandingAside {
  ~StandingAside() { stand_aside(before); }
  const bool before = stand_aside(true);
};

// Tells a profile what a call really did, and tests whether the original ever had to run one.
struct Notes {
  bool has_run = false;  // the engine has run the call, and not only products within the original's run of it
  std::vector<std::string> kernels;
  int64_t misses = 0;
  std::string fallback;  // why the original ran the call, if it did
};

// Between these two, the functions below write to this thread's notes.
void open_notes();
Notes close_notes();

void note_kernels(const Program& program);
void note_kernel(std::string_view name);
// For a call that the engine has run to its end. This also counts it as a hit or a miss.
void note_call(const Plan& plan, const Spelling& spelling);
void note_fallback(std::string_view reason);
// For a product that the patch leaves to the original by choice, and which is no part of another call.
bool would_open_notes();
void note_passing_on(std::string_view reason);
constexpr const char* kNoClearGain = "no clear gain expected on these operands and options";
constexpr const char* kLoweredPrecision = "the precision of float32 is lowered, which torch makes use of";
// Returns the condition. If that holds, the call that this thread passes on next has this reason.
bool declines_if(bool condition, const char* reason);
const char* take_reason_to_decline();

// In all threads, since the process began.
int64_t count_fallbacks();

// The Python function that every call has to be shown to while a profile is open, and otherwise null.
void* observer();
void set_observer(void* function);
inline bool is_profiled() { return observer() != nullptr; }

}  // namespace fasteinsum
