// A permuted copy as transposes of squares, each of which is a vector wide and stays in registers.
//
// Some dimensions that are contiguous in the result form the rows of a matrix, and some that are contiguous
// in the operand its columns. A last square moves back to fit, within its block.
#ifdef FE_SET  // the loops

template <int Bytes>
class Squares {
  static constexpr int kSide = kGeometry.vector_bytes / Bytes;
  // Elements smaller than a word are first gathered from this many rows into words.
  static constexpr int kInWord = Bytes < 4 ? 4 / Bytes : 1;
  using V = Vector<std::conditional_t<Bytes <= 4, uint32_t, uint64_t>>;

 public:
  static void run(const SquarePlan& plan, const Job& job) {
    int64_t row_offsets[2 * kLongestBlock], column_offsets[2 * kLongestBlock];
    Range listed_rows = {}, listed_columns = {};
    for (int64_t block = job.blocks.begin; block < job.blocks.end && !job.should_stop(); ++block) {
      const int64_t rest = block / plan.columns.blocks;
      const Range columns = plan.columns.block(block % plan.columns.blocks);
      const Range rows = plan.rows.block(rest % plan.rows.blocks);
      const Offsets origin = Odometer(plan.outer, rest / plan.rows.blocks).offset;
      const int64_t row_origin = list(plan.rows, rows, kLeft, listed_rows, row_offsets);
      const int64_t column_origin = list(plan.columns, columns, kResult, listed_columns, column_offsets);
      const char* from =
          static_cast<const char*>(job.left) + (origin[kLeft] + row_origin + columns.begin) * Bytes;
      char* to = static_cast<char*>(job.result) + (origin[kResult] + column_origin + rows.begin) * Bytes;
      const bool streams = plan.streams && reinterpret_cast<uintptr_t>(to) % kLineBytes == 0;
      (streams ? copy_block<true> : copy_block<false>)(from, row_offsets, rows.end - rows.begin, to,
                                                       column_offsets, columns.end - columns.begin);
    }
    if (plan.streams) finish_streaming();
  }

 private:
  // Lists offsets in bytes, and returns the element that they count from. Along one dimension, a list serves
  // every range of its length.
  static int64_t list(const SquareSide& side, Range range, Side tensor, Range& listed, int64_t* offsets) {
    const int64_t first = side.dims.size() == 1 ? range.begin : 0;
    range = {range.begin - first, range.end - first};
    if (range.begin != listed.begin || range.end != listed.end) {
      Odometer at(side.dims, range.begin);
      for (int64_t i = 0; i < range.end - range.begin; ++i, at.advance())
        offsets[i] = at.offset[tensor] * Bytes;
      listed = range;
    }
    return first * side.dims[0].stride[tensor];
  }

  template <bool Streams>
  static void copy_block(const char* from, const int64_t* rows, int64_t height, char* to,
                         const int64_t* columns, int64_t width) {
    for (int64_t next_column = 0; next_column < width; next_column += kSide) {
      const int64_t column = std::min(next_column, width - kSide);
      for (int64_t next_row = 0; next_row < height; next_row += kSide) {
        const int64_t row = std::min(next_row, height - kSide);
        copy_square<Streams>(from + column * Bytes, rows + row, to + row * Bytes, columns + column);
      }
    }
  }

  template <bool Streams>
  static FE_INLINE void copy_square(const char* from, const int64_t* rows, char* to, const int64_t* columns) {
    constexpr int kVectors = kSide / kInWord;
    for (int place = 0; place < kInWord; ++place) {
      V square[kVectors];
      FE_UNROLL
      for (int i = 0; i < kVectors; ++i) square[i] = load_words(from, rows + i * kInWord, place);
      transpose<Bytes == 16 ? 2 : 1>(square);
      FE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        char* const target = to + columns[i * kInWord + place];
        if constexpr (Streams) {
          write_past_caches(target, square[i]);
        } else {
          prefetch_to_write(target + 2 * kLineBytes);
          write(target, square[i]);
        }
      }
    }
  }

  static FE_INLINE V load_words(const char* from, const int64_t* rows, [[maybe_unused]] int place) {
    V words = {};
    FE_UNROLL
    for (int row = 0; row < kInWord; ++row) {
      prefetch_to_l2(from + rows[row] + kBytesAhead);
      if constexpr (kInWord == 1)
        words = read<V>(from + rows[row]);
      else
        words |= (read<V>(from + rows[row]) >> 8 * Bytes * place & ((1u << 8 * Bytes) - 1))
                 << 8 * Bytes * row;
    }
    return words;
  }
};

void run_squares(const SquarePlan& plan, const Job& job) {
  constexpr std::array kBySize = {Squares<1>::run, Squares<2>::run, Squares<4>::run, Squares<8>::run,
                                  Squares<16>::run};
  kBySize[std::countr_zero(uint64_t(bytes_of(job.types.element[kLeft])))](plan, job);
}

#else  // the plan
#include <optional>
#include <vector>

#include "cpu/kernels/copy/copies.h"

namespace fasteinsum::cpu {
namespace {

// Measured on Skylake.
constexpr int64_t kLongestBlock = 1024;  // in elements
constexpr int64_t kBlockRowBytes = 128, kBlockColumnBytes = 2048, kBytesAhead = 128;
// In cycles. A wider vector takes more shuffles.
constexpr double kSquareVector = 2, kShuffledByte = 3.0 / 64, kGatheredRow = 2;
constexpr double kListedOffset = 3, kSquareBlock = 150;

struct SquareSide {
  std::vector<Dim> dims;
  int64_t size = 1, extent = 1, blocks = 1;

  // The last one takes what is left.
  Range block(int64_t index) const {
    return {index * extent, index + 1 == blocks ? size : (index + 1) * extent};
  }
};

struct SquarePlan {
  SquareSide rows, columns;
  std::vector<Dim> outer;
  bool streams;  // whole lines go straight to memory, which then need not be read first
};

}  // namespace
}  // namespace fasteinsum::cpu

#define FE_LOOPS "cpu/kernels/copy/squares.cpp"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {
namespace {

// Moves the dimension that continues a side in its tensor, if there is one.
bool extend(SquareSide& side, Side tensor, Dims& rest) {
  const Dim* next = ranges::find(rest, side.size, [&](const Dim& dim) { return dim.stride[tensor]; });
  if (next == rest.end()) return false;
  side.dims.push_back(*next);
  side.size *= next->size;
  rest.erase(next - rest.begin());
  return true;
}

// Nothing unless both sides are a square long.
std::optional<SquarePlan> find_sides(const Step& step, const Machine& machine) {
  const int64_t item = bytes_of(step.element[kLeft]), side = machine.geometry().vector_bytes / item;
  SquarePlan plan = {};
  Dims rest = step.dims;
  const auto has_room = [&](const SquareSide& grown) { return grown.size * item < kBlockColumnBytes; };
  for (bool rows_grow = true, columns_grow = true; rows_grow || columns_grow;) {
    if (rows_grow && (!columns_grow || plan.rows.size <= plan.columns.size))
      rows_grow = extend(plan.rows, kResult, rest) && has_room(plan.rows);
    else
      columns_grow = extend(plan.columns, kLeft, rest) && has_room(plan.columns);
  }
  if (std::min(plan.rows.size, plan.columns.size) < std::max<int64_t>(side, 2)) return std::nullopt;
  const auto cut = [&](SquareSide& whole, int64_t bytes) {
    whole.extent = std::min({whole.size, round_up(bytes / item, side), kLongestBlock});
    whole.blocks = whole.size / whole.extent;
  };
  cut(plan.columns, kBlockColumnBytes);
  cut(plan.rows,
      std::max(kBlockRowBytes, kBlockRowBytes * kBlockColumnBytes / (plan.columns.size * item) / 4));
  sort_by(rest, kLeft);
  plan.outer.assign(rest.begin(), rest.end());
  const auto keeps_lines = [&](const Dim& dim) { return dim.stride[kResult] * item % kLineBytes == 0; };
  plan.streams = step.exceeds(kResult, machine.caches.l3 / 2) && plan.rows.size * item % kLineBytes == 0 &&
                 ranges::all_of(plan.columns.dims, keeps_lines) && side * item == kLineBytes;
  return plan;
}

bool applies(const Step& step, const Census& census, const Machine& machine, Variant) {
  return only_moves(step, census) && find_sides(step, machine);
}

double price(const Step& step, const Machine& machine, Variant) {
  const SquarePlan plan = *find_sides(step, machine);
  const int64_t item = bytes_of(step.element[kLeft]), side = machine.geometry().vector_bytes / item;
  const double vectors = round_up(plan.rows.size, side) * ceil_div(plan.columns.size, side);
  const double listed = (plan.rows.dims.size() > 1) * plan.rows.size +
                        (plan.columns.dims.size() > 1) * plan.columns.size * plan.rows.blocks;
  const double each_vector = kSquareVector + kShuffledByte * side * item + kGatheredRow * (4 / item);
  return volume(plan.outer) * (vectors * each_vector + listed * kListedOffset +
                               plan.rows.blocks * plan.columns.blocks * kSquareBlock);
}

std::unique_ptr<Kernel> plan(Step& step, const Machine& machine, Variant) {
  auto kernel = std::make_unique<PlannedKernel<SquarePlan>>();
  kernel->plan = *find_sides(step, machine);
  kernel->name = "transpose";
  kernel->loops = FE_FOR_SET(machine.isa, run_squares);
  kernel->blocks = volume(kernel->plan.outer) * kernel->plan.rows.blocks * kernel->plan.columns.blocks;
  return kernel;
}

}  // namespace

extern const Family kTranspose = {applies, price, plan};

}  // namespace fasteinsum::cpu
#endif
