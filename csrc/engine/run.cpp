#include "engine/run.h"

#include <atomic>
#include <cstring>
#include <utility>

#include "cpu/refinements/range.h"
#include "cpu/scratch.h"
#include "engine/caches.h"
#include "engine/host.h"
#include "engine/pages.h"

namespace fasteinsum {
namespace {

thread_local Progress* own_progress = nullptr;
thread_local bool stands_aside = false;

void run_program(Workspace& workspace, const Run& run, Findings* findings) {
  const Program& program = *run.plan.program;
  note_kernels(program);
  if (program.cycles() < kCyclesOfLongWork)
    return program.run(run.operands, run.result, workspace,
                       {run.scaling, nullptr, findings, run.label_sizes});
  Watch watch(run.poll, own_progress);
  program.run(run.operands, run.result, workspace, {run.scaling, &watch, findings, run.label_sizes});
  watch.throw_if_stopped();
}

}  // namespace

bool stand_aside(bool on) { return std::exchange(stands_aside, on); }
bool is_standing_aside() { return stands_aside; }
void count_progress_in(Progress* progress) { own_progress = progress; }

void run_with(Workspace& workspace, const Run& run) { run_program(workspace, run, nullptr); }

bool run_at(const Run& run, std::span<const Operand> operands) {
  const Plan& plan = run.plan;
  std::optional<WithoutSparePages> frugal;
  if (plan.keeps_limit) frugal.emplace();
  if (plan.program->cycles() >= kCyclesOfLongWork) make_room_for(plan.program->footprint().total());
  const int64_t bytes = plan.program->arena_bytes();
  const bool is_kept = bytes < int64_t(kHugePage);  // by this thread, for its next call
  const cpu::Scratch kept(cpu::Scratch::Intermediates, is_kept ? bytes : 0);
  const std::unique_ptr<void, void (*)(void*)> pages(is_kept ? nullptr : take_pages(bytes), give_back_pages);
  ArenaWorkspace workspace(is_kept ? kept.data() : static_cast<char*>(pages.get()));
  if (poisons_new_memory && bytes > 0) std::memset(workspace.arena, 255, bytes);
  Findings findings;
  run_program(workspace, run, &findings);
  if (findings.skipped_zeros) note_kernel("skipping zeros");
  if (findings.overflow || (findings.underflow && !run.may_excuse_underflow)) return false;
  return !findings.underflow ||
         cpu::is_underflow_harmless(operands, run.operands, {{plan.type}, run.result_sizes, plan.strides},
                                    run.result, host_machine());
}

namespace {

std::atomic<void*> current_observer = nullptr;
std::atomic<int64_t> fallbacks = 0;
thread_local std::optional<Notes> own_notes;
thread_local const char* reason_to_decline = kNoClearGain;

bool takes_notes() { return is_profiled() && own_notes; }

}  // namespace

void open_notes() {
  reason_to_decline = kNoClearGain;
  own_notes.emplace();
}
Notes close_notes() { return std::exchange(own_notes, std::nullopt).value_or(Notes()); }

void note_kernels(const Program& program) {
  if (!takes_notes()) return;
  std::vector<std::string> names;
  program.list_kernels(names);
  for (const std::string& name : names) note_kernel(name);
}

void note_kernel(std::string_view name) {
  if (takes_notes() && !ranges::count(own_notes->kernels, name)) own_notes->kernels.emplace_back(name);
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

bool would_open_notes() { return is_profiled() && !own_notes && !stands_aside; }

bool declines_if(bool condition, const char* reason) {
  if (condition && is_profiled()) reason_to_decline = reason;
  return condition;
}

const char* take_reason_to_decline() { return std::exchange(reason_to_decline, kNoClearGain); }

void note_passing_on(std::string_view reason) {
  if (takes_notes()) own_notes->fallback = reason;
}

int64_t count_fallbacks() { return fallbacks; }
void* observer() { return current_observer.load(std::memory_order_relaxed); }
void set_observer(void* function) { current_observer = function; }

}  // namespace fasteinsum
