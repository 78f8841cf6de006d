// The loops around the GEMM tile; cpu/kernels/gemm/plan.h has the scheme.
// Each of these headers builds on those above it.
#include "cpu/kernels/gemm/tile.h"

#include "cpu/kernels/gemm/multiplier.h"

#include "cpu/kernels/gemm/doubles.h"
#include "cpu/kernels/gemm/exponentials.h"
#include "cpu/kernels/gemm/unit_tile.h"
#include "cpu/kernels/gemm/words.h"

#include "cpu/kernels/gemm/pack.h"

#include "cpu/kernels/gemm/addend.h"
#include "cpu/kernels/gemm/adjacent_terms.h"
#include "cpu/kernels/gemm/lookahead.h"
#include "cpu/kernels/gemm/tile_store.h"

template <Element Type, class Ring>
class Gemm {
  using E = Elements<Type>;
  using Real = typename E::Real;
  static constexpr int kParts = E::kParts, kLanes = E::kLanes;
  static constexpr int64_t kTileRows = kGeometry.tile_rows, kTileColumns = kGeometry.tile_vectors * kLanes;

  static constexpr int64_t kRowsAhead = 3 * kTileRows, kLineElements = kLineBytes / bytes_of(Type);
  static constexpr bool kMayReadInPlace = may_read_in_place(Type) && Ring::kIsPlain;
  static constexpr int64_t kMostRows = most_tile_rows(kGeometry, Type);

 public:
  static void run(const GemmPlan& plan, const Job& job) {
    Gemm gemm(plan, job, job.scratch);
    for (int64_t share = job.blocks.begin; share < job.blocks.end; ++share) gemm.run_share(share);
  }

 private:
  Gemm(const GemmPlan& plan, const Job& job, char* memory)
      : job_(job),
        plan_(plan),
        store_(job),
        multiplier_(plan),
        addend_(plan, job),
        rows_(plan_.rows, kLeft, kResult, plan_.block_rows, memory + plan.scratch.rows),
        columns_(plan_.columns, kRight, kResult, plan_.block_columns, memory + plan.scratch.columns),
        sums_(plan_.sums, kLeft, kRight, plan_.block_sum, memory + plan.scratch.sums),
        group_(plan_.batch, kLeft, kRight, plan_.group, memory + plan.scratch.group),
        lookahead_(plan_.lookahead_lines, memory + plan.scratch.lookahead),
        left_terms_(reinterpret_cast<int64_t*>(memory + plan.scratch.left_terms)),
        packed_left_(reinterpret_cast<Real*>(memory + plan.scratch.left)),
        packed_right_(reinterpret_cast<Real*>(memory + plan.scratch.right)),
        partials_(reinterpret_cast<Real*>(memory + plan.scratch.partials)) {
    for (int row = 0; row < kMostRows; ++row) {
      packed_rows_[row] = row * plan_.left_pitch / kParts;
      spare_rows_[row] = row * (plan_.holds_partials ? plan_.partials_pitch / kParts : kTileColumns);
    }
  }

  struct Share {
    int64_t column, first_row, group;
  };

  FE_INLINE Share find_share(int64_t flat) const {
    const int64_t column = take(flat, plan_.column_shares) * plan_.block_columns;
    const int64_t first_row = take(flat, plan_.row_shares) * plan_.share_rows;
    return {column, first_row, flat};
  }

  void run_share(int64_t share) {
    auto [column, first_row, group] = find_share(share);
    const int64_t last_row = std::min(plan_.m, first_row + plan_.share_rows);
    if (plan_.triangular) first_row = std::max(first_row, column);
    if (first_row >= last_row || job_.should_stop()) return;
    locate_group(group);
    cover_columns(column);

    for (int64_t block = job_.pieces.begin; block < job_.pieces.end; ++block) {
      cover_sum(block * plan_.block_sum);
      first_block_ = block == job_.pieces.begin;
      last_block_ = block + 1 == job_.pieces.end;
      adds_addend_ = job_.addend && block == 0;  // of the whole sum, which threads may share
      if (!right_in_place()) pack_right();
      for (int64_t row = first_row; row < last_row; row += plan_.block_rows) {
        if (job_.should_stop()) return;
        rows_.cover(row, std::min(plan_.block_rows, last_row - row));
        if (plan_.pack_left) pack_left();
        if (plan_.lookahead_lines > 0) look_past(share, block, row - first_row, last_row - first_row);
        Real* const partials =
            partials_ + (plan_.holds_partials ? (row - first_row) * plan_.partials_pitch : 0);
        for (int64_t member = 0; member < members_; ++member)
          multiply_block({member, row, column, partials + member * plan_.partials_block});
      }
    }
  }

  // Aims at the block that will be packed after this one. Rows count from the share's first.
  void look_past(int64_t share, int64_t block, int64_t row, int64_t rows) {
    if (plan_.lookahead == kRight && row > 0) return;  // the first rows have done so
    if (plan_.lookahead == kLeft && row + plan_.block_rows < rows)
      return look_ahead(share, block, row + plan_.block_rows);
    if (!last_block_) return look_ahead(share, block + 1, 0);
    if (share + 1 < job_.blocks.end) look_ahead(share + 1, job_.pieces.begin, 0);
  }

  void look_ahead(int64_t share, int64_t block, int64_t row) {
    const Side side = plan_.lookahead;
    const auto offset = [side](const std::vector<Dim>& dims, int64_t flat) {
      int64_t total = 0;
      for (const Dim& dim : dims) total += take(flat, dim.size) * dim.stride[side];
      return total;
    };
    const Share next = find_share(share);
    lookahead_.learn(sums_[side], side == kLeft ? rows_[kLeft] : columns_[kRight]);
    lookahead_.aim(side == kLeft ? job_.left : job_.right,
                   offset(plan_.batch, next.group) + offset(plan_.sums, block * plan_.block_sum) +
                       offset(plan_.rows, next.first_row + row) + offset(plan_.columns, next.column));
  }

  // Splits the innermost index off a flat one.
  static FE_INLINE int64_t take(int64_t& flat, int64_t count) {
    if (count == 1) return 0;
    const int64_t index = flat % count;
    flat /= count;
    return index;
  }

  void locate_group(int64_t flat) {
    const int64_t in_run = take(flat, plan_.groups_in_run) * plan_.group;
    const int64_t first = flat * plan_.group_run + in_run;
    members_ = std::min(plan_.group, plan_.group_run - in_run);
    for (int64_t member = 0; member < members_; ++member) {
      Matrix& matrix = matrices_[member] = {};
      for (int64_t rest = first + member; const Dim& dim : plan_.batch) {
        const int64_t index = take(rest, dim.size);
        for (Side side : kSides) matrix.origin[side] += index * dim.stride[side];
        matrix.in_addend += index * dim.addend_stride;
      }
    }
    if (plan_.group > 1) group_.cover(first, members_);
  }

  FE_INLINE int64_t origin_in_matrix(Side side) const {
    return rows_.origin(side) + columns_.origin(side) + sums_.origin(side);
  }
  FE_INLINE int64_t origin(Side side, int64_t member) const {
    return matrices_[member].origin[side] + origin_in_matrix(side);
  }

  // A whole last vector is stored straight from its register. Columns that it repeats get the same bits
  // twice, and are added only once if the same tile holds both, since a tile reads all before it writes.
  void cover_columns(int64_t start) {
    const int64_t count = std::min(plan_.block_columns, plan_.n - start);
    if (!columns_.cover(start, count) || count % kLanes == 0 || count < kLanes || job_.scaling) return;
    const bool overwrites = plan_.sum_blocks == 1 || plan_.holds_partials;
    const int64_t first = overwrites ? count - kLanes : count / kTileColumns * kTileColumns;
    if (columns_[kResult].runs[first] >= std::max<int64_t>(kLanes, count - first))
      columns_.move_back_last(kLanes);
  }

  void cover_sum(int64_t start) {
    if (!sums_.cover(start, std::min(plan_.block_sum, plan_.k - start))) return;
    const Line& line = sums_[kLeft];
    for (int64_t i = 0; i < line.count * kParts; ++i) {
      left_terms_[i] = plan_.pack_left ? i : line.offsets[i / kParts] * kParts + i % kParts;
    }
  }

  void pack(Side side, const Line& rows, const Line& columns, int64_t member_pitch,
            Packing<Real> packing) const {
    const void* operand = side == kLeft ? job_.left : job_.right;
    if (plan_.grouped[side]) {
      const int64_t row_pitch = std::exchange(packing.row_pitch, member_pitch);
      const int64_t start = group_.origin(side) + origin_in_matrix(side);
      for (int64_t row = 0; row < rows.count; ++row, packing.to += row_pitch)
        Packer<Type>::pack(operand, start + rows.offsets[row], group_[side], columns, packing);
      return;
    }
    for (int64_t member = 0; member < members_; ++member, packing.to += member_pitch) {
      Packer<Type>::pack(operand, origin(side, member), rows, columns, packing);
    }
  }

  FE_INLINE void pack_left() {
    if constexpr (may_have_adjacent_terms(Type)) {
      if (plan_.has_adjacent_terms)
        return WordPacker<Type>::pack_left(
            job_.left, origin(kLeft, 0), rows_[kLeft],
            {packed_left_, rows_[kLeft].count, plan_.left_pitch, sums_[kLeft].count});
    }
    pack(kLeft, rows_[kLeft], sums_[kLeft], plan_.left_block,
         {packed_left_, plan_.left_pitch, kParts * kTileColumns, false, {}});
    for (int64_t member = 0; member < members_; ++member)
      multiplier_.take_left({packed_left_ + member * plan_.left_block, rows_[kLeft].count, plan_.left_pitch,
                             sums_[kLeft].count});
  }

  FE_INLINE void pack_right() {
    if constexpr (may_have_adjacent_terms(Type)) {
      if (plan_.has_adjacent_terms)
        return WordPacker<Type>::pack_right(
            job_.right, origin(kRight, 0), plan_.sums[0].stride[kRight], columns_[kRight],
            {packed_right_, columns_[kRight].count, plan_.panel, sums_[kRight].count});
    }
    Packing<Real> packing = {packed_right_, kParts * kParts * kTileColumns, plan_.panel, true,
                             job_.types.conjugated};
    if constexpr (has_words(Type) && Type != Element::Bool) {
      if (plan_.method == Method::Words && !plan_.grouped[kRight] &&
          Packer<Type>::has_vectors(columns_[kRight])) {
        const auto* operand = static_cast<const typename E::Item*>(job_.right);
        for (int64_t member = 0; member < members_; ++member, packing.to += plan_.right_block)
          Packer<Type>::pack_pairs(operand + origin(kRight, member), sums_[kRight], columns_[kRight],
                                   packing);
        return;
      }
    }
    pack(kRight, sums_[kRight], columns_[kRight], plan_.right_block, packing);
    for (int64_t member = 0; member < members_; ++member)
      multiplier_.take_right({packed_right_ + member * plan_.right_block, columns_[kRight].count, plan_.panel,
                              sums_[kRight].count});
  }

  FE_INLINE bool right_in_place() const { return kMayReadInPlace && plan_.right_in_place; }

  // Two middling strips are faster than a full one and a sliver.
  FE_INLINE int64_t strip_height(int64_t remaining) const {
    if (kMostRows > kTileRows && plan_.method == Method::MatrixUnit) return std::min(remaining, kUnitSide);
    return remaining >= 2 * kTileRows ? kTileRows : remaining > kTileRows ? (remaining + 1) / 2 : remaining;
  }

  // Where a tile puts its sums.
  enum class Target {
    Result,
    Partials,  // which add up the blocks of the sum, and are stored after the last
    Spare,     // which holds one tile, and is stored or added to the result at once
  };

  FE_INLINE void set_factors(Tile<Real>& tile, Target target) const {
    constexpr Real kOverwrite = 0, kAdd = 1;
    tile.alpha = target == Target::Result ? store_.alpha() : Real(1);
    if (first_block_)
      tile.beta = target == Target::Result ? store_.beta() : kOverwrite;
    else
      tile.beta = target == Target::Spare ? kOverwrite : kAdd;
  }

  // Of one matrix: the rows and columns that are listed, times one block of the sum.
  struct Block {
    int64_t member, first_row, first_column;
    Real* partials;
  };

  // Some of a block's rows, which tiles sweep across its columns.
  struct Strip {
    int64_t row, height;
    int64_t result_origin;
    Real* partials;
  };

  void multiply_block(const Block& block) {
    const int64_t member = block.member, rows = rows_[kResult].count, columns = columns_[kResult].count;
    const int64_t result_origin = origin(kResult, member), left_origin = origin(kLeft, member);
    const Real* right = right_in_place() ? static_cast<const Real*>(job_.right) + origin(kRight, member)
                                         : packed_right_ + member * plan_.right_block;
    Tile<Real> tile;
    tile.left_terms = left_terms_;
    tile.terms = multiplier_.words_for(sums_[kLeft].count * kParts);
    tile.panel_pitch = plan_.sums[0].stride[kRight];
    tile.lines_per_turn = plan_.lines_per_turn;
    tile.addend = {};
    if (adds_addend_) {
      addend_.begin_block(matrices_[member].in_addend, block.first_column,
                          std::min(plan_.block_columns, plan_.n - block.first_column), columns);
    }
    multiplier_.begin_block();
    for (int64_t row = 0, height; row < rows; row += height) {
      height = strip_height(rows - row);
      const Strip strip = {row, height, result_origin, block.partials + row * plan_.partials_pitch};
      aim_at_strip(tile, member, left_origin, row);
      if (adds_addend_) addend_.begin_strip(block.first_row + row, height);
      // Of a triangle, a row needs the columns up to its own number.
      const int64_t end =
          plan_.triangular ? std::min(columns, block.first_row + row + height - block.first_column) : columns;
      for (int64_t column = 0, panel = 0; column < end; column += kTileColumns, panel += plan_.panel) {
        tile.panel = right + (right_in_place() ? columns_[kRight].offsets[column] : panel);
        fetch_ahead(tile, strip, column, column + kTileColumns >= end);
        multiply_tile_at(tile, strip, column);
      }
    }
    multiplier_.end_block();
  }

  // A strip's last tile fetches the next strip, and the others the block that will be packed next.
  FE_INLINE void fetch_ahead(Tile<Real>& tile, const Strip& strip, int64_t column, bool is_last) {
    tile.ahead = plan_.prefetch_left && is_last
                     ? Prefetch<Real>{tile.left, tile.left_rows + strip.height, tile.terms / 2, true}
                     : lookahead_.take(tile.terms / 2 * tile.lines_per_turn);
    if (!plan_.prefetch_result) return;
    const Line &rows = rows_[kResult], &columns = columns_[kResult];
    for (int64_t at = column; at < std::min(column + kTileColumns, columns.count); at += kLineElements) {
      prefetch_result(strip.result_origin + columns.offsets[at],
                      rows.offsets + std::min(strip.row + kRowsAhead, rows.count));
    }
  }

  FE_INLINE void multiply_tile_at(Tile<Real>& tile, const Strip& strip, int64_t column) {
    const Line &rows = rows_[kResult], &all = columns_[kResult];
    const Line columns = {all.offsets + column, all.runs + column,
                          std::min(kTileColumns, all.count - column)};
    const Target target = aim_at_result(tile, strip.result_origin, rows.offsets + strip.row, columns)
                              ? Target::Result
                          : plan_.holds_partials ? Target::Partials
                                                 : Target::Spare;
    if (target != Target::Result)
      aim_at_scratch(tile, target == Target::Spare ? spare_ : strip.partials + column * kParts);
    set_factors(tile, target);
    if (adds_addend_) tile.addend = addend_.for_tile(column);
    multiplier_.multiply(tile, strip.height, ceil_div(columns.count, kLanes));
    if (target == Target::Result || (target == Target::Partials && !last_block_)) return;
    store_.put({.values = tile.to,
                .pitch = spare_rows_[1] * kParts,
                .origin = strip.result_origin,
                .rows = rows.offsets + strip.row,
                .height = strip.height,
                .run = rows.runs[strip.row],
                .adds = target == Target::Spare && !first_block_},
               columns);
  }

  FE_INLINE void aim_at_strip(Tile<Real>& tile, int64_t member, int64_t left_origin, int64_t row) const {
    tile.left = plan_.pack_left ? packed_left_ + member * plan_.left_block + row * plan_.left_pitch
                                : static_cast<const Real*>(job_.left) + left_origin * kParts;
    tile.left_rows = plan_.pack_left ? packed_rows_ : rows_[kLeft].offsets + row;
  }

  // Returns false unless the tile's columns are whole vectors of a result that it may write itself.
  FE_INLINE bool aim_at_result(Tile<Real>& tile, int64_t origin, const int64_t* rows,
                               const Line& columns) const {
    bool direct = store_.direct() && !plan_.holds_partials;
    for (int v = 0; v * kLanes < columns.count; ++v) {
      direct &= columns.runs[v * kLanes] >= kLanes;
      tile.to_columns[v] = columns.offsets[v * kLanes];
    }
    if (direct) {
      tile.to = store_.direct() + origin * kParts;
      tile.to_rows = rows;
    }
    return direct;
  }

  FE_INLINE void aim_at_scratch(Tile<Real>& tile, Real* scratch) const {
    tile.to = scratch;
    tile.to_rows = spare_rows_;
    for (int v = 0; v < kGeometry.tile_vectors; ++v) tile.to_columns[v] = v * kLanes;
  }

  FE_INLINE void prefetch_result(int64_t origin, const int64_t* rows) const {
    const int64_t bytes = bytes_of(job_.types.element[kResult]);
    FE_UNROLL
    for (int row = 0; row < kTileRows; ++row)
      prefetch_to_write(static_cast<char*>(job_.result) + (origin + rows[row]) * bytes);
  }

  const Job& job_;
  const GemmPlan& plan_;
  const TileStore<Type, Ring> store_;
  Multiplier<Type, Ring> multiplier_;
  AddendPacker<Type> addend_;
  Table rows_, columns_, sums_, group_;
  Lookahead<Type> lookahead_;
  int64_t* const left_terms_;
  Real *const packed_left_, *const packed_right_, *const partials_;
  struct Matrix {
    Offsets origin;
    int64_t in_addend;
  } matrices_[kLargestGroup];
  static_assert(kLanes <= kLargestGroup);
  int64_t members_ = 1;
  bool first_block_ = true, last_block_ = true, adds_addend_ = false;
  int64_t packed_rows_[kMostRows], spare_rows_[kMostRows];
  alignas(kLineBytes) Real spare_[kMostRows * kTileColumns * kParts];
};

void run_gemm(const GemmPlan& plan, const Job& job) { WithRing<Gemm>::run(plan, job); }
