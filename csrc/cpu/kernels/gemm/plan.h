// Plans for the GEMM kernel, which reaches any strides through tables of offsets.
//
//                        columns                A share is share_rows x block_columns of the result.
//                    +---+---+---+              For each block of the sum it packs the right operand
//        block_sum   | right, in |              into panels that stay in L2, and sweeps strips of the
//                    | panels    |              left operand across them. A strip is only broadcast,
//      +---------+   +---+---+---+              so it is read where it lies, unless it needs
//      |  strip  |   |tile|  ->  |              converting or would not stay in L1.
//      +---------+   +-----------+
//      |  left   |   |  result   |  rows
//
// A product with few rows would spend longer packing the right operand than multiplying it, so it reads
// contiguous columns where they lie too.
//
// Complex products use the real tile: a left element is two terms, against b and i*b on the right.
#pragma once

#include <vector>

#include "cpu/kernel.h"

namespace fasteinsum::cpu {

constexpr bool may_read_in_place(Element type) { return type == Element::F32 || type == Element::F64; }

// How the tiles multiply.
enum class Method : uint8_t {
  Direct,
  Words,         // several narrow terms in each 32-bit word
  Bytes,         // four terms of int8 in each, with VNNI
  MatrixUnit,    // as many as fit, on AMX
  Doubles,       // 64-bit integers as doubles, where that is exact
  Exponentials,  // log space, by an ordinary product wherever that is safe
};

constexpr int64_t kLargestGroup = 16;
constexpr int64_t kUnitSide = 16;  // the rows of a tile on the matrix unit, and the words in each

constexpr bool has_words(Element type) { return type < Element::I32 || type == Element::BF16; }
constexpr bool suits_matrix_unit(Element type) {
  return type == Element::BF16 || type == Element::I8 || type == Element::U8;
}
// Bools take only half the bits, so that the parts of a split sum can be added without wrapping to 0.
constexpr int terms_in_word(Element type, Method method) {
  if (type == Element::Bool) return 16;
  return method == Method::Bytes || method == Method::MatrixUnit ? 4 / bytes_of(type) : 2;
}
constexpr int64_t most_tile_rows(const Geometry& geometry, Element type) {
  return suits_matrix_unit(type) && geometry.vector_bytes == 4 * kUnitSide ? kUnitSide : geometry.tile_rows;
}

struct GemmBlocks {
  int64_t m, n, k;
  int64_t block_rows, block_columns, block_sum, share_rows;
  // Where a batch dimension is an operand's innermost, a cache line holds several matrices, and
  // this many are packed together.
  int64_t group;
  int64_t group_run, groups_in_run;  // the matrices that are cut into groups: no group spans two runs
  std::array<bool, 2> grouped;
  bool pack_left, prefetch_left, right_in_place;
  Method method;
  // In each word, as they lie in the left operand, so that packing moves whole words.
  bool has_adjacent_terms;
  bool triangular;      // tiles whose columns all come after their rows are left out
  bool holds_partials;  // partial sums wait in scratch, because the result's type cannot hold them
  int64_t group_count, row_shares, column_shares, sum_blocks;

  int64_t share_count() const { return group_count * row_shares * column_shares; }
  double weight(int64_t share) const {
    const int64_t column = share % column_shares * block_columns,
                  row = share / column_shares % row_shares * share_rows;
    const int64_t width = std::min(block_columns, n - column), end = std::min(row + share_rows, m);
    return double(width) * std::max<int64_t>(0, end - std::max(row, triangular ? column + width / 2 : 0));
  }
};

struct GemmPlan : GemmBlocks {
  std::vector<Dim> batch, rows, columns, sums;
  // Where each part of a thread's scratch memory begins, in bytes.
  struct {
    int64_t rows, columns, sums, group, lookahead, left_terms;  // tables of offsets
    int64_t addend, left, right, partials;                      // blocks of numbers
  } scratch;
  // Sizes in scratch, counted in real numbers.
  int64_t left_pitch, left_block, panel, right_block, partials_pitch, partials_block;
  int64_t exponentials_at;
  bool fuses_pairs, prefetch_result, addend_by_rows;
  Side lookahead;           // the operand whose next block the tiles fetch,
  int64_t lookahead_lines;  // at most how much of it,
  int64_t lines_per_turn;   // and how much for every two terms
};

// Whether the processor has AMX, the system allows it, and it agrees with the vector kernel.
bool has_working_matrix_unit();

// The loops, for one instruction set.
void (*gemm_loops(Isa isa))(const GemmPlan&, const Job&);

// An upper bound on the offset tables for `count` indices.
constexpr int64_t table_bytes(int64_t count) { return round_up((count + 64) * 32, kLineBytes); }

}  // namespace fasteinsum::cpu
