#include "engine/run.h"

#include <cstring>

#include "cpu/scratch.h"
#include "engine/host.h"
#include "engine/pages.h"

namespace fasteinsum {
namespace {

// A thread keeps an arena up to this size for its next call.
constexpr int64_t kKeptArenaBytes = 8 << 20;

void run_in(char* arena, const Program& program, const Buffer* operands, const Buffer& result,
            const Context& context) {
  if (poisons_new_memory && arena) std::memset(arena, 255, program.arena_bytes());
  ArenaWorkspace workspace(arena);
  program.run(operands, result, workspace, context);
}

}  // namespace

void run_at(const Program& program, const Buffer* operands, const Buffer& result, const Context& context) {
  if (program.arena_bytes() <= kKeptArenaBytes) {
    const cpu::Scratch kept(cpu::Scratch::Intermediates, program.arena_bytes());
    return run_in(kept.data(), program, operands, result, context);
  }
  const std::unique_ptr<void, void (*)(void*)> pages(take_pages(program.arena_bytes()), give_back_pages);
  run_in(static_cast<char*>(pages.get()), program, operands, result, context);
}

}  // namespace fasteinsum
