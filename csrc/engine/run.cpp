#include "engine/run.h"

#include <cstring>

#include "cpu/scratch.h"
#include "engine/host.h"
#include "engine/pages.h"

namespace fasteinsum {
namespace {

// A thread keeps an arena up to this size for its next call.
constexpr int64_t kKeptArenaBytes = 8 << 20;

thread_local Progress* own_progress = nullptr;

}  // namespace

void count_progress_in(Progress* progress) { own_progress = progress; }

void run_with(Workspace& workspace, const Program& program, const Buffer* operands, const Buffer& result,
              const Scaling* scaling, void (*poll)()) {
  if (program.cycles() < kCyclesOfLongWork) return program.run(operands, result, workspace, {scaling});
  Watch watch(poll, own_progress);
  program.run(operands, result, workspace, {scaling, &watch});
  watch.throw_if_stopped();
}

void run_at(const Program& program, const Buffer* operands, const Buffer& result, const Scaling* scaling,
            void (*poll)()) {
  const int64_t bytes = program.arena_bytes();
  const bool is_kept = bytes <= kKeptArenaBytes;
  const cpu::Scratch kept(cpu::Scratch::Intermediates, is_kept ? bytes : 0);
  const std::unique_ptr<void, void (*)(void*)> pages(is_kept ? nullptr : take_pages(bytes), give_back_pages);
  ArenaWorkspace workspace(is_kept ? kept.data() : static_cast<char*>(pages.get()));
  if (poisons_new_memory && bytes > 0) std::memset(workspace.arena, 255, bytes);
  run_with(workspace, program, operands, result, scaling, poll);
}

}  // namespace fasteinsum
