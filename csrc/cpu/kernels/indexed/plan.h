// How an indexed step is cut up.
#pragma once

#include <optional>

#include "cpu/indexed.h"
#include "cpu/kernel.h"

namespace fasteinsum::cpu {

// The entries that are worked on at once. Their coordinates stay in L1.
constexpr int64_t kChunk = 512, kChunkRoom = kChunk + 32;

// Of a row, that are summed in registers.
constexpr int kMostStripVectors = 8;
constexpr int64_t kMostStripBytes = kMostStripVectors * kAvx512Geometry.vector_bytes;

// Narrow heads go together, so that the entries are read once for all of them. Heads are the indices of the
// first outer dimension.
constexpr int kHeadsAtOnce = 4;

constexpr int kMostVectorFactors = 4;  // in one sweep for gradients, with the cotangent

// Whether cpu/kernels/indexed/direct.h has loops for rows of such numbers.
inline bool has_direct_strips(const IndexedStep& step) {
  return step.semiring == Semiring::Plain && !is_integer(step.type);
}

// The cycles for each compressed row, even an empty one (Zen 5).
constexpr double kCompressedRow = 8;

// Where each thread keeps a result of its own. The first is to clear it, and to add it to the others.
constexpr double kOwnResultByte = 0.25;
constexpr int64_t kMostBytesApart = 32 << 20;

struct IndexedPlan {
  IndexedPlan(const IndexedStep& step, const Machine& machine);

  const IndexedStep& step;
  // How outputs come about, and so what threads share.
  enum Way {
    ByRows,     // each compressed coordinate has outputs of its own
    ByEntries,  // each entry has
    Scatter,    // any entry may add to any output. Threads share the range of the coordinate `key`.
    Apart       // the same, but threads share the entries, and each has a result of its own
  } way = Scatter;
  int key = -1;
  bool overwrites = false;     // every output is stored, so the result need not be cleared
  bool fetches_ahead = false;  // since a tensor is too large for L2
  bool fetches_far = false;    // since it may well come from memory
  // Of a contiguous matrix times a vector, the axis that the result has. Otherwise -1.
  int axis_of_vector = -1;
  bool picks_rows_of_table = false;  // and adds them up for each row of the result, with at most one weight
  bool packs_table = false;          // each strip of that table is copied first
  int64_t rows_at_once = INT64_MAX;  // so many go through all strips before the next ones begin
  bool keeps_heads_apart = false;    // although they may be narrow enough to go together
  // Where each entry takes its row in this one, for a dot with its pick from another, or to add it to its
  // pick from the result.
  int factor_by_rows = -1;
  int inner = -1;                     // the dense dimension that vectors run along
  std::vector<int> outer;             // the others
  std::vector<int> scalars, vectors;  // the factors without `inner`, and those with it

  int64_t turns() const;  // through the outer dimensions
  // Whether a row may reach into one line more than its length needs, as in most of NumPy's arrays.
  [[gnu::pure]] bool straddles_lines(const IndexedTensor& tensor, int64_t item_bytes) const;
};

// One thread's part: the rows, the entries, or the range of the key.
struct IndexedJob {
  const IndexedPlan& plan;
  Range range;
  Watch* watch;
};

// False if a coordinate is out of range.
bool run_indexed_job(const IndexedJob& job, Isa isa);
// The last factors of the job's step are written: they are the gradients of as many first ones.
bool run_gradients_job(const IndexedJob& job, int gradients, Isa isa);
// Stores the empty sum.
void clear_indexed_result(const IndexedStep& step, Range elements);
void clear_whole_result(const IndexedStep& step, const Machine& machine);
// The whole of a step whose way is Scatter, given its price. False if a coordinate is out of range.
bool run_scatter(IndexedPlan plan, double cycles, const Machine& machine, Watch* watch);
// Finds where each row's entries begin. False unless the rows are in order and in range.
bool compress_rows(Coordinates rows, int64_t entries, const Machine& machine, int64_t* starts);

// Where one of some parts with equal work begins: a row if the step is compressed, and otherwise an entry.
int64_t bound_of_part(const IndexedStep& step, int64_t part, int64_t parts);
// Row pointers have to begin at the first entry, and end after the last.
bool covers_entries(const IndexedStep& step);
// Adds up in order the results that the parts of a step have kept for themselves.
void add_up_parts(const IndexedStep& step, char* first_part, int64_t pitch, int parts, char* total,
                  int64_t elements, const Machine& machine);

// Whether no two entries share an element of it, and every element has an entry.
inline bool lies_on_entries(const IndexedTensor& tensor) {
  return tensor.along_entries != 0 && ranges::none_of(tensor.along_coordinates, std::identity());
}

}  // namespace fasteinsum::cpu
