// A permuted copy whose contiguous axes are too short for squares. A small tile has whole cache lines of both
// tensors, and a table says how to shuffle each 16 bytes of its result together from windows on the operand.
#ifdef FE_SET  // the loops

using Chunk = Vector<uint8_t, kChunkBytes>;

FE_INLINE Chunk pick_bytes(Chunk window, Chunk picks) {
#if FE_X86_BITS > 0
  return bits<Chunk>(_mm_shuffle_epi8(bits<__m128i>(window), bits<__m128i>(picks)));
#elif defined(__aarch64__)
  Chunk picked;
  asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(picked) : "w"(window), "w"(picks));
  return picked;
#else
  Chunk picked = {};
  for (int i = 0; i < kChunkBytes; ++i) picked[i] = picks[i] == kNoByte ? 0 : window[picks[i]];
  return picked;
#endif
}

// With Windows at 0, it takes their number from the plan.
template <int Windows>
void shuffle_tile(const ShufflePlan& plan, const char* from, char* to) {
  const int64_t windows = Windows ? Windows : plan.windows_in_chunk;
  const Window* window = plan.windows.data();
  for (const int64_t target : std::span(plan.targets)) {
    Chunk chunk = {};
    for (int64_t i = 0; i < windows; ++i, ++window)
      chunk |= pick_bytes(read<Chunk>(from + window->offset), read<Chunk>(window->picks.data()));
    write(to + target, chunk);
  }
}

void run_shuffles(const ShufflePlan& plan, const Job& job) {
  constexpr std::array kByWindows = {shuffle_tile<0>, shuffle_tile<1>, shuffle_tile<2>, shuffle_tile<3>,
                                     shuffle_tile<4>};
  const auto copy_tile = kByWindows[plan.windows_in_chunk <= 4 ? plan.windows_in_chunk : 0];
  const char* const operand = static_cast<const char*>(job.left);
  char* const result = static_cast<char*>(job.result);
  Odometer at(plan.loops, job.blocks.begin);
  for (int64_t block = job.blocks.begin; block < job.blocks.end; ++block) {
    // A loop's last tile also covers what is left of its dimension, with a tile that has moved back.
    Offsets origins[4] = {at.offset};
    int count = 1;
    for (const auto& [loop, shift] : plan.remainders) {
      if (at.index(loop) + 1 < plan.loops[loop].size) continue;
      for (int i = 0; i < count; ++i)
        origins[count + i] = {origins[i][kLeft] + shift[kLeft], 0, origins[i][kResult] + shift[kResult]};
      count *= 2;
    }
    at.advance();
    for (int64_t line : plan.operand_lines) prefetch_to_l2(operand + at.offset[kLeft] + line);
    for (int64_t line : plan.result_lines) prefetch_to_l2(result + at.offset[kResult] + line);
    for (int i = 0; i < count; ++i)
      copy_tile(plan, operand + origins[i][kLeft], result + origins[i][kResult]);
  }
}

#else  // the plan
#include <vector>

#include "cpu/kernels/copy/copies.h"

namespace fasteinsum::cpu {
namespace {

constexpr int kChunkBytes = 16;
constexpr uint8_t kNoByte = 0x80;

struct Window {
  int64_t offset;
  std::array<uint8_t, kChunkBytes> picks;
};

// All its offsets and strides count in bytes.
struct ShufflePlan {
  std::vector<Dim> loops;  // over the tiles
  std::vector<std::pair<int, Offsets> > remainders;
  std::vector<int64_t> targets;  // of a tile's chunks
  std::vector<Window> windows;
  int64_t windows_in_chunk;
  std::vector<int64_t> operand_lines, result_lines;  // that are fetched for the next tile
};

}  // namespace
}  // namespace fasteinsum::cpu

#define FE_LOOPS "cpu/kernels/copy/shuffles.cpp"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {
namespace {

// Measured on Skylake.
constexpr int64_t kMostTileBytes = 8 << 10, kLeastTileBytes = 1 << 10;
constexpr double kWindowCycles = 1.2, kChunkCycles = 0.6, kTileCycles = 40, kTableByteCycles = 12;

// Widens the tile until it has a run of this many elements in one tensor. Only one dimension is cut for that.
void widen(Dims& tile, const Dims& dims, Side side, int64_t wanted) {
  for (int64_t run = 1; run < wanted;) {
    const Dim* next = ranges::find(dims, run, [&](const Dim& dim) { return dim.stride[side]; });
    if (next == dims.end()) return;
    const int64_t needed = ceil_div(wanted, run);
    int64_t& extent = tile[next - dims.begin()].size;
    extent = std::max(extent, next->size < 2 * needed ? next->size : needed);
    if (extent < next->size) return;
    run *= extent;
  }
}

// The step's dimensions in the result's order, each with its extent in the tile.
Dims tile_of(const Dims& dims, int64_t item) {
  Dims best;
  for (int64_t bytes = 2 * kChunkBytes; bytes <= kMostTileBytes; bytes *= 2) {
    Dims tile = dims;
    for (Dim& dim : tile) dim.size = 1;
    for (Side side : {kResult, kLeft}) widen(tile, dims, side, bytes / item);
    if (!best.empty() && volume(tile) * item > kMostTileBytes) break;
    best = tile;
    if (bytes >= 4 * kLineBytes && volume(tile) * item >= kLeastTileBytes) break;
  }
  return best;
}

struct Tiling {
  explicit Tiling(const Step& step) : dims(step.dims), item(bytes_of(step.element[kLeft])) {
    sort_by(dims, kResult);
    tile = tile_of(dims, item);
    run = leading_run(tile, kResult);
  }

  // The fewest windows for the chunk that starts with this element of the tile.
  std::vector<Window> windows_at(int64_t first) const {
    std::vector<std::pair<int64_t, int> > sources;
    Odometer at(tile, first);
    for (int byte = 0; byte < kChunkBytes; byte += item, at.advance())
      sources.push_back({at.offset[kLeft] * item, byte});
    ranges::sort(sources);
    std::vector<Window> windows;
    for (const auto& [offset, byte] : sources) {
      if (windows.empty() || offset + item > windows.back().offset + kChunkBytes) {
        windows.push_back({std::min(offset, span_of(tile, kLeft) * item - kChunkBytes), {}});
        windows.back().picks.fill(kNoByte);
      }
      for (int i = 0; i < item; ++i) windows.back().picks[byte + i] = offset - windows.back().offset + i;
    }
    return windows;
  }

  Dims dims, tile;
  int64_t item, run;
};

bool applies(const Step& step, const Census& census, const Machine&, Variant) {
  if (!only_moves(step, census)) return false;
  const Tiling tiling(step);
  return std::min(tiling.run, span_of(tiling.tile, kLeft)) * tiling.item >= kChunkBytes;
}

double price(const Step& step, const Machine& machine, Variant) {
  const Tiling tiling(step);
#ifdef __aarch64__
  const bool picks_at_once = machine.isa == Isa::Portable;
#else
  const bool picks_at_once = machine.isa != Isa::Portable;
#endif
  const double window = picks_at_once ? kWindowCycles : 2 * kChunkBytes;
  const double chunks = volume(tiling.tile) / tiling.run * ceil_div(tiling.run * tiling.item, kChunkBytes);
  double tiles = 1;
  for (int d = 0; d < tiling.dims.size(); ++d) tiles *= ceil_div(tiling.dims[d].size, tiling.tile[d].size);
  // Making the table counts too, since a small copy may be planned for a single call.
  return tiles * (chunks * (tiling.windows_at(0).size() * window + kChunkCycles) + kTileCycles) +
         chunks * kTableByteCycles;
}

void list_chunks(ShufflePlan& plan, const Tiling& tiling) {
  const int64_t in_chunk = kChunkBytes / tiling.item;
  std::vector<std::vector<Window> > chunks;
  for (int64_t run = 0; run < volume(tiling.tile); run += tiling.run) {
    for (int64_t start = 0; start < tiling.run; start += in_chunk) {
      const int64_t first = run + std::min(start, tiling.run - in_chunk);
      plan.targets.push_back(Odometer(tiling.tile, first).offset[kResult] * tiling.item);
      chunks.push_back(tiling.windows_at(first));
      plan.windows_in_chunk = std::max<int64_t>(plan.windows_in_chunk, chunks.back().size());
    }
  }
  for (std::vector<Window>& chunk : chunks) {
    chunk.resize(plan.windows_in_chunk, Window(chunk.back()));
    plan.windows.insert(plan.windows.end(), chunk.begin(), chunk.end());
  }
}

void list_loops(ShufflePlan& plan, const Tiling& tiling) {
  std::vector<std::pair<Dim, Offsets> > loops;
  for (int d = 0; d < tiling.dims.size(); ++d) {
    const int64_t size = tiling.dims[d].size, extent = tiling.tile[d].size;
    if (size == extent) continue;
    auto& [loop, shift] = loops.emplace_back(Dim{size / extent, {}}, Offsets{});
    for (Side side : kSides) {
      loop.stride[side] = tiling.dims[d].stride[side] * tiling.item * extent;
      shift[side] = tiling.dims[d].stride[side] * tiling.item * (size % extent);
    }
  }
  ranges::stable_sort(loops, {}, [](const auto& loop) {
    return std::min(loop.first.stride[kLeft], loop.first.stride[kResult]);
  });
  for (const auto& [loop, shift] : loops) {
    if (shift[kResult] != 0) plan.remainders.push_back({plan.loops.size(), shift});
    plan.loops.push_back(loop);
  }
}

std::vector<int64_t> lines_of(std::vector<int64_t> offsets) {
  for (int64_t& offset : offsets) offset -= offset % kLineBytes;
  ranges::sort(offsets);
  offsets.erase(std::unique(offsets.begin(), offsets.end()), offsets.end());
  return offsets;
}

std::unique_ptr<Kernel> plan(Step& step, const Machine& machine, Variant) {
  auto kernel = std::make_unique<PlannedKernel<ShufflePlan> >();
  ShufflePlan& plan = kernel->plan;
  const Tiling tiling(step);
  list_chunks(plan, tiling);
  list_loops(plan, tiling);
  if (step.exceeds(kResult, machine.caches.l2)) {
    for (const Window& window : plan.windows) plan.operand_lines.push_back(window.offset);
    plan.operand_lines = lines_of(plan.operand_lines);
    plan.result_lines = lines_of(plan.targets);
  }
  kernel->name = "shuffle";
  kernel->loops = FE_FOR_SET(machine.isa, run_shuffles);
  kernel->blocks = volume(plan.loops);
  return kernel;
}

}  // namespace

extern const Family kShuffle = {applies, price, plan};

}  // namespace fasteinsum::cpu
#endif
