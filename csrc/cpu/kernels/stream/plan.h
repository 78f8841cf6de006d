// Plans for the streaming kernels, which read both operands where they lie and pack nothing.
//
//   for each block of the result                  `blocks`
//     for each piece of the sum                   `pieces`
//       for each entry of the block               `entries`: an element, or for Lanes a vector
//         for each term of the piece              `terms`: an element, or for Dot a contiguous run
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
  Window,  // within one vector's width: a load and a permutation
  Scattered,
  Broadcast,
  Absent,
};

constexpr bool has_pattern(Access how) { return how == Access::Window || how == Access::Scattered; }

// Lanes: how much of the result one entry locates.
enum class Addressing : uint8_t {
  EachVector,
  Adjacent,   // the first of each kEntriesAtOnce locates them all, since they are adjacent
  WholeRow,   // `run` elements, in a step without a sum
  Repeating,  // likewise, one vector in each repeat of a row whose lanes follow a pattern
};

constexpr int kEntriesAtOnce = 4;  // independent sums, which hide the latency of an FMA
constexpr int kMaxEntries = 256;
constexpr int64_t kMostPaddedBytes = 4096;
constexpr int64_t kLongestPattern = 24;  // of the short dimensions that a vector's lanes run through

struct Loop {
  int64_t size, extent, count;
  Offsets stride;
  int64_t entry_stride = 0;  // of a block's loop: the entries for each index, or 0 if vectors run along it
};

struct StreamPlan {
  Form form;
  std::array<Access, 3> access;
  std::vector<Loop> blocks, pieces;
  int64_t block_count, piece_count;

  struct Entry {
    Offsets offset;
    int64_t pattern;  // where its lanes' offsets start in `lane_offsets`
  };
  std::vector<Entry> entries;
  Addressing addressing;
  // For a repeating row.
  struct Repeats {
    int64_t count = 1;  // of whole ones
    // From an entry's vector to the same one of the next repeat, and back from there for a last, partial one.
    Offsets step = {}, back = {};
    int64_t entries_per_window = 0;  // if one window serves a whole repeat, and the right operand stays
  } repeats;

  // Only for a scaled step, which must store nothing twice. One for each entry that is no padding.
  struct Lanes {
    int64_t position,
        first_new;  // along the vectors: of its first lane, and of the first that no earlier entry has
  };
  std::vector<Lanes> lanes;
  int64_t pattern_length;  // positions for each index of the loop that the vectors run along
  bool entries_overlap;

  std::array<std::vector<int64_t>, 3> lane_offsets;
  std::array<std::vector<int32_t>, 2> window_words;  // the same offsets in 32-bit words
  std::array<int64_t, 2> last_window;                // from past here, a window would leave the operand
  std::array<int64_t, 2> padded_bytes = {};          // of a small one, which is copied to where no window can

  std::array<bool, 2> prefetched;  // a piece fetches the same addresses of the next one
  bool prefetch_result = false;

  std::vector<std::array<int64_t, 2>> terms;
  int64_t terms_per_index;  // of pieces[0], whose last piece may be short
  int64_t run;              // the length of a row, or of a Dot's term; 0 if pieces[0] cuts that itself
};

// The loops, for one instruction set.
void (*stream_loops(Isa isa))(const StreamPlan&, const Job&);

}  // namespace fasteinsum::cpu
