#include "engine/run.h"

#include <cstring>

#include "cpu/range.h"
#include "cpu/scratch.h"
#include "engine/host.h"
#include "engine/notes.h"
#include "engine/pages.h"

namespace fasteinsum {
namespace {

// A thread keeps an arena up to this size for its next call.
constexpr int64_t kKeptArenaBytes = 8 << 20;

thread_local Progress* own_progress = nullptr;

void run_program(Workspace& workspace, const Run& run, RangeFaults* faults) {
  const Program& program = *run.plan.program;
  note_kernels(program);
  if (program.cycles() < kCyclesOfLongWork)
    return program.run(run.operands, run.result, workspace, {run.scaling, nullptr, faults});
  Watch watch(run.poll, own_progress);
  program.run(run.operands, run.result, workspace, {run.scaling, &watch, faults});
  watch.throw_if_stopped();
}

}  // namespace

void count_progress_in(Progress* progress) { own_progress = progress; }

void run_with(Workspace& workspace, const Run& run) { run_program(workspace, run, nullptr); }

bool run_at(const Run& run, std::span<const Operand> operands) {
  const Plan& plan = run.plan;
  std::optional<WithoutSparePages> frugal;
  if (plan.keeps_limit) frugal.emplace();
  const int64_t bytes = plan.program->arena_bytes();
  const bool is_kept = bytes <= kKeptArenaBytes;
  const cpu::Scratch kept(cpu::Scratch::Intermediates, is_kept ? bytes : 0);
  const std::unique_ptr<void, void (*)(void*)> pages(is_kept ? nullptr : take_pages(bytes), give_back_pages);
  ArenaWorkspace workspace(is_kept ? kept.data() : static_cast<char*>(pages.get()));
  if (poisons_new_memory && bytes > 0) std::memset(workspace.arena, 255, bytes);
  RangeFaults faults;
  run_program(workspace, run, &faults);
  if (faults.overflow) return false;
  return !faults.underflow ||
         cpu::is_underflow_harmless(operands, run.operands, {{plan.type}, plan.sizes, plan.strides},
                                    run.result, host_machine());
}

}  // namespace fasteinsum
