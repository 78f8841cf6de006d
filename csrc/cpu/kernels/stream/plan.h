// Plans for the streaming kernels, which read both operands where they lie and pack nothing.
//
//   for each block of the result                  `blocks`
//     for each piece of the sum                   `pieces`
//       for each cell of the block               `cells`: an element, or for Lanes a vector
//         for each term of the piece              `terms`: an element, or for Dot a contiguous run
//
// A vector's lanes may run through several short dimensions. Take "n,c->nc" with c of size 3, and 4 lanes:
//
//     result   n0c0 n0c1 n0c2 n1c0 | n1c1 n1c2 n2c0 n2c1 | n2c2 n3c0 n3c1 n3c2 | n4c0 ...
//     left      0    0    0    1   |  1    1    2    2   |  2    3    3    3   |  4
//
// The `period` is 3. A vector starts at one of its 3 places, and each has a `table` of the lanes' offsets. On
// the left these fit in a `window`: one load, and a permutation. After a `lap` of three vectors, the same
// tables come again.
//
// A last block or vector that would stick out moves back and recomputes part of its neighbour,
// with the same bits. So nothing needs a mask, and nothing is read past an operand's end.
#pragma once

#include <vector>

#include "cpu/kernel.h"

namespace fasteinsum::cpu {

enum class Form : uint8_t {
  Scalar,  // any strides, one element at a time
  Dot,     // vectors along the sum
  Lanes,   // vectors along kept dimensions
};

// How the lanes of one vector lie in a tensor.
enum class Access : uint8_t {
  Contiguous,
  Window,      // within one vector's width: a load and a permutation
  WideWindow,  // within two vectors, or four
  Scattered,
  Broadcast,
  Absent,
};

constexpr int kAccesses = int(Access::Absent) + 1, kWidestWindow = 4;  // in vectors

constexpr bool is_window(Access how) { return how == Access::Window || how == Access::WideWindow; }
constexpr bool has_table(Access how) { return is_window(how) || how == Access::Scattered; }
// A wide one beats a gather where one instruction picks from two vectors, and there are lanes enough.
constexpr bool has_access(const Geometry& geometry, Element type, Access how) {
  const bool suits_wide =
      geometry.vector_bytes == kAvx512Geometry.vector_bytes && geometry.lanes(type) > kWidestWindow;
  return !is_window(how) || (geometry.has_window(type) && (how == Access::Window || suits_wide));
}

// Lanes: how much of the result one cell locates.
enum class Addressing : uint8_t {
  EachVector,
  Adjacent,  // the first of each kCellsAtOnce locates them all, since they are adjacent
  WholeRow,  // `run` elements, in a step without a sum
  InLaps,    // likewise, one vector in each lap of a row
};

constexpr int kCellsAtOnce = 4;  // independent sums, which hide the latency of an FMA
constexpr int kMaxCells = 256;
constexpr int64_t kMostPaddedBytes = 4096;
constexpr int64_t kLongestPeriod = 24;  // of the short dimensions that a vector's lanes run through

struct Loop {
  int64_t size, extent, count;
  Offsets stride;
  int64_t cell_stride = 0;  // of a block's loop: the cells for each index, or 0 if vectors run along it
};

struct StreamPlan {
  Form form;
  std::array<Access, 3> access;
  std::vector<Loop> blocks, pieces;
  int64_t block_count, piece_count;

  struct Cell {
    Offsets offset;
    int64_t table;  // where its lanes' offsets start in `lane_offsets`
  };
  std::vector<Cell> cells;
  Addressing addressing;
  // For a row in laps.
  struct Laps {
    int64_t count = 1;  // of whole ones
    // From a cell's vector to the same one of the next lap, and back from there for a last, partial one.
    Offsets step = {}, back = {};
    int64_t cells_per_window = 0;  // if one window serves a whole lap, and the right operand stays
  } laps;

  // Only for a scaled step, which must store nothing twice. One for each cell that is no padding.
  struct Lanes {
    int64_t position,
        first_new;  // along the vectors: of its first lane, and of the first that no earlier cell has
  };
  std::vector<Lanes> lanes;
  int64_t period;  // positions for each index of the loop that the vectors run along
  bool cells_overlap;

  std::array<std::vector<int64_t>, 3> lane_offsets;
  std::array<std::vector<int32_t>, 2> window_words;  // the same offsets in 32-bit words
  std::array<int64_t, 2> window_vectors = {}, furthest_cell = {};
  std::array<int64_t, 2> last_window;        // from past here, a window would leave the operand
  std::array<int64_t, 2> padded_bytes = {};  // of a small one, which is copied to where no window can

  std::array<bool, 2> prefetched;  // a piece fetches the same addresses of the next one
  bool prefetch_result = false;

  std::vector<std::array<int64_t, 2>> terms;
  int64_t terms_per_index;  // of pieces[0], whose last piece may be short
  int64_t run;              // the length of a row, or of a Dot's term; 0 if pieces[0] cuts that itself
};

// The loops, for one instruction set.
void (*stream_loops(Isa isa))(const StreamPlan&, const Job&);

}  // namespace fasteinsum::cpu
