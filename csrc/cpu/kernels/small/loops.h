// The loops of `small matrices`. cpu/kernels/small/plan.cpp has the scheme.

template <Element Type, bool InPairs>
class SmallMatrices {
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;
  using V = typename E::V;
  static constexpr int kParts = E::kParts, kLanes = E::kLanes, kTileRows = kGeometry.tile_rows / kParts;
  using Narrow = FirstElements<Type>;
  static constexpr int kTermsInWord = InPairs ? 2 : 1;

 public:
  static void run(const SmallPlan& plan, const Job& job) {
    if constexpr (has_small_matrices(kGeometry, Type)) {
      for (int64_t block = job.blocks.begin; block < job.blocks.end && !job.should_stop(); ++block)
        run_block(plan, job, block);
    }
  }

 private:
  // Tiles of one shape that cover some columns of some matrices.
  struct Tiles {
    const Item *left, *right, *addend;
    Item* result;
    Dim batch, rows, sum;
    int64_t columns, addend_step;  // the second is 1, or 0 for an addend that a whole row shares
    // Each tile fetches some lines of each tensor, from here on.
    std::array<const char*, 3> ahead;
    Offsets lines_for_tile;
    int64_t rows_ahead, lines_for_row;
  };

  static void run_block(const SmallPlan& plan, const Job& job, int64_t block) {
    const int64_t row_block = block % plan.row_blocks, group = block / plan.row_blocks % plan.groups,
                  outer = block / plan.row_blocks / plan.groups;
    const int64_t first_matrix = group * plan.group, first_row = row_block * plan.block_rows;
    const int64_t rows = row_block == plan.row_blocks - 1 ? plan.rows.size - first_row : plan.block_rows;
    Offsets origin = Odometer(plan.outer, outer).offset;
    for (Side side : kSides)
      origin[side] += first_matrix * plan.batch.stride[side] + first_row * plan.rows.stride[side];
    Tiles tiles = {static_cast<const Item*>(job.left) + origin[kLeft],
                   static_cast<const Item*>(job.right) + origin[kRight],
                   static_cast<const Item*>(job.addend),
                   static_cast<Item*>(job.result) + origin[kResult],
                   plan.batch,
                   plan.rows,
                   plan.sum,
                   0,
                   plan.columns.addend_stride,
                   {},
                   plan.lines_for_tile,
                   plan.rows_ahead,
                   plan.lines_for_row};
    tiles.batch.size = std::min(plan.group, plan.batch.size - first_matrix);
    if (job.addend)
      tiles.addend += offset_in_addend(plan.outer, outer) + first_matrix * plan.batch.addend_stride +
                      first_row * plan.rows.addend_stride;
    tiles.ahead = {reinterpret_cast<const char*>(tiles.left) + plan.ahead[kLeft],
                   reinterpret_cast<const char*>(tiles.right) + plan.ahead[kRight],
                   reinterpret_cast<const char*>(tiles.result) + plan.ahead[kResult]};
    const bool is_copied = block > job.blocks.begin && row_block > 0;  // for the rows before
    Item* copy = reinterpret_cast<Item*>(job.scratch);
    if (plan.packs) {
      if (!is_copied) pack_right(plan, tiles, copy);
      read_right_from(tiles, copy, plan.sum.size, plan.packed_pitch);
      copy += plan.group * plan.sum.size * plan.packed_pitch;
    }
    if constexpr (InPairs) {
      if (!is_copied) pair_right(plan, tiles, copy);
      read_right_from(tiles, copy, ceil_div(plan.sum.size, 2), 2 * plan.packed_pitch);
    }
    tiles.rows.size = rows;

    // Whole tiles, and then one with the columns that are left.
    const int64_t width = plan.tile_vectors * kLanes, columns = plan.columns.size,
                  whole = columns / width * width;
    if ((tiles.columns = whole) > 0) multiply_with<kTileRows>(tiles, plan.tile_rows, width);
    if (whole == columns) return;
    // A last vector moves back, and computes some columns again.
    const int64_t start = std::min(whole, std::max<int64_t>(columns - kLanes, 0));
    tiles.right += start * kTermsInWord;
    tiles.result += start;
    if (tiles.addend) tiles.addend += start * tiles.addend_step;
    tiles.columns = columns - start;
    multiply_with<kTileRows>(tiles, plan.last_tile_rows, tiles.columns);
  }

  static FE_INLINE void read_right_from(Tiles& tiles, const Item* copy, int64_t rows, int64_t pitch) {
    tiles.right = copy;
    tiles.sum.stride[kRight] = pitch;
    if (tiles.batch.in(kRight)) tiles.batch.stride[kRight] = rows * pitch;
  }

  // Each two rows become a row of words. An odd last one becomes a row of floats.
  static void pair_right(const SmallPlan& plan, const Tiles& tiles, Item* to) {
    const int64_t terms = plan.sum.size, columns = plan.columns.size, pitch = tiles.sum.stride[kRight];
    const Narrow first(std::min<int64_t>(columns, kLanes));
    for (int64_t matrix = 0; matrix < (tiles.batch.in(kRight) ? tiles.batch.size : 1); ++matrix) {
      for (int64_t term = 0; term < terms; term += 2, to += 2 * plan.packed_pitch) {
        const Item* const row = tiles.right + matrix * tiles.batch.stride[kRight] + term * pitch;
        for (int64_t next = 0; next < columns; next += kLanes) {
          const int64_t column = std::min(next, columns - first.count);
          Words words = bits<Words>(first.load(row + column));
          if (term + 1 < terms) words = words >> 16 | bits<Words>(first.load(row + pitch + column));
          write(to + 2 * column, words);
        }
      }
    }
  }

  static void pack_right(const SmallPlan& plan, const Tiles& tiles, Item* to) {
    const int64_t terms = plan.sum.size, columns = plan.columns.size, pitch = plan.packed_pitch;
    const int64_t along_sum = plan.sum.stride[kRight], along_columns = plan.columns.stride[kRight];
    const int64_t next_matrix = plan.batch.stride[kRight];
    for (int64_t matrix = 0; matrix < (plan.batch.in(kRight) ? tiles.batch.size : 1);
         ++matrix, to += terms * pitch) {
      const Item* const from = tiles.right + matrix * plan.batch.stride[kRight];
      if (along_columns == 1 && columns >= kLanes) {
        for (int64_t term = 0; term < terms; ++term) {
          for (int64_t next = 0; next < columns; next += kLanes) {
            const int64_t column = std::min(next, columns - kLanes);
            prefetch_to_l2(from + term * along_sum + column + next_matrix);
            E::store(to + term * pitch + column, E::load(from + term * along_sum + column));
          }
        }
      } else if (packs_in_squares(plan, kLanes)) {
        for (int64_t column = 0; column < columns; column += kLanes) {
          for (int64_t next = 0; next < terms; next += kLanes) {
            const int64_t term = std::min(next, terms - kLanes);
            V square[kLanes];
            FE_UNROLL
            for (int i = 0; i < kLanes; ++i) {
              const Item* const source = from + std::min(column + i, columns - 1) * along_columns + term;
              prefetch_to_l2(source + next_matrix);
              square[i] = E::load(source);
            }
            transpose<kParts>(square);
            FE_UNROLL
            for (int i = 0; i < kLanes; ++i) E::store(to + (term + i) * pitch + column, square[i]);
          }
        }
      } else {
        for (int64_t term = 0; term < terms; ++term) {
          _Pragma("GCC unroll 4") for (int64_t column = 0; column < columns; ++column)
              to[term * pitch + column] = from[term * along_sum + column * along_columns];
        }
      }
    }
  }

  template <int Rows>
  static void multiply_with(Tiles& tiles, int64_t rows, int64_t width) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return multiply_with<Rows - 1>(tiles, rows, width);
    }
    if (width < kLanes) return multiply<Rows, 1, true>(tiles);
    multiply_up_to<Rows, 1>(tiles, width);
  }

  template <int Rows, int Vectors>
  static FE_INLINE void multiply_up_to(Tiles& tiles, int64_t width) {
    if constexpr (Vectors < most_vectors(kGeometry) && Rows * kParts <= most_rows(kGeometry, Vectors + 1)) {
      if (width > Vectors * kLanes) return multiply_up_to<Rows, Vectors + 1>(tiles, width);
    }
    multiply<Rows, Vectors, false>(tiles);
  }

  template <int Rows, int Vectors, bool IsNarrow>
  static __attribute__((noinline)) void multiply(Tiles& tiles) {
    constexpr int64_t kWide = Vectors * kLanes;
    const int64_t columns = tiles.columns, last_row = tiles.rows.size - Rows;
    const int64_t last_vector = IsNarrow ? 0 : std::min(columns, kWide) - kLanes;
    const bool fetches = tiles.lines_for_tile != Offsets{};
    const Narrow narrow(IsNarrow ? columns : 0);
    for (int64_t matrix = 0; matrix < tiles.batch.size; ++matrix) {
      // A last strip moves back too.
      for (int64_t next = 0; next < tiles.rows.size; next += Rows) {
        const int64_t row = std::min(next, last_row);
        const auto corner = [&](Side side) FE_INLINE_LAMBDA {
          return matrix * tiles.batch.stride[side] + row * tiles.rows.stride[side];
        };
        const Item* const left = tiles.left + corner(kLeft);
        const Item* const right = tiles.right + matrix * tiles.batch.stride[kRight];
        Item* const result = tiles.result + corner(kResult);
        if (tiles.rows_ahead > 0) fetch_rows<Rows>(tiles, left);
        for (int64_t column = 0; column < columns; column += kWide) {
          if (fetches) fetch_ahead(tiles);
          const Item* addend = tiles.addend;
          if (addend)
            addend += matrix * tiles.batch.addend_stride + row * tiles.rows.addend_stride +
                      column * tiles.addend_step;
          multiply_tile<Rows, Vectors, IsNarrow>(
              tiles, {left, right + column * kTermsInWord, addend, result + column}, last_vector, narrow);
        }
      }
    }
  }

  static FE_INLINE void fetch_ahead(Tiles& tiles) {
    FE_UNROLL
    for (Side side : kSides) {
      const char* line = tiles.ahead[side];
      for (int64_t rest = tiles.lines_for_tile[side]; rest > 0; --rest, line += kLineBytes)
        prefetch_to_l2(line);
      tiles.ahead[side] = line;
    }
  }

  template <int Rows>
  static FE_INLINE void fetch_rows(const Tiles& tiles, const Item* strip) {
    const int64_t pitch = tiles.rows.stride[kLeft];
    for (int64_t line = 0; line < tiles.lines_for_row; ++line) {
      const Item* const first = strip + tiles.rows_ahead * pitch + line * (kLineBytes / sizeof(Item));
      FE_UNROLL
      for (int row = 0; row < Rows; ++row) prefetch_to_l2(first + row * pitch);
    }
  }

  struct Corners {
    const Item *left, *right, *addend;
    Item* result;
  };

  template <int Rows, int Vectors, bool IsNarrow>
  static FE_INLINE void multiply_tile(const Tiles& tiles, Corners at, int64_t last_vector,
                                      const Narrow& narrow) {
    const auto column = [&](int v) FE_INLINE_LAMBDA { return v == Vectors - 1 ? last_vector : v * kLanes; };
    const auto load = [&](const Item* row, int v)
                          FE_INLINE_LAMBDA { return IsNarrow ? narrow.load(row) : E::load(row + column(v)); };
    const int64_t left_pitch = tiles.rows.stride[kLeft], left_step = tiles.sum.stride[kLeft],
                  right_step = tiles.sum.stride[kRight];
    TileSums<V, Rows * kParts, Vectors> sums = {};
    int64_t terms = tiles.sum.size;
    const auto load_right = [&](int v) FE_INLINE_LAMBDA {
      return InPairs ? read<V>(at.right + 2 * column(v)) : load(at.right, v);
    };
    if constexpr (InPairs) {
      for (; terms > 1; terms -= 2, at.left += 2, at.right += right_step) {
        sums.add_term(
            load_right, [&](int row) FE_INLINE_LAMBDA { return read<Real>(at.left + row * left_pitch); },
            [](V a, V b, V sum) FE_INLINE_LAMBDA { return add_bfloat16_pairs(sum, a, b); });
      }
    }
    if (!InPairs || terms > 0) {
      do {
        sums.add_term(
            load_right,
            [&](int row)
                FE_INLINE_LAMBDA { return E::widen(at.left[row / kParts * left_pitch].part[row % kParts]); },
            [&](V a, V b, V sum)
                FE_INLINE_LAMBDA { return IsNarrow ? narrow.words.multiply_add(a, b, sum) : sum + a * b; });
        at.left += left_step;
        at.right += right_step;
      } while (!InPairs && --terms > 0);
    }

    const int64_t result_pitch = tiles.rows.stride[kResult], addend_pitch = tiles.rows.addend_stride;
    const auto store = [&](const auto& with_addend) FE_INLINE_LAMBDA {
      FE_UNROLL
      for (int row = 0; row < Rows; ++row, at.result += result_pitch, at.addend += addend_pitch) {
        FE_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const V total = with_addend(sums.template total<kParts>(row, v), v);
          IsNarrow ? narrow.store(at.result, total) : E::store(at.result + column(v), total);
        }
      }
    };
    if (!at.addend)
      store([](V total, int) FE_INLINE_LAMBDA { return total; });
    else if (tiles.addend_step == 1)
      store([&](V total, int v) FE_INLINE_LAMBDA { return total + load(at.addend, v); });
    else
      store([&](V total, int) FE_INLINE_LAMBDA { return total + E::broadcast(at.addend); });
  }
};

template <Element Type>
using TermByTerm = SmallMatrices<Type, false>;

void run_small_matrices(const SmallPlan& plan, const Job& job) {
  if (plan.in_pairs) return SmallMatrices<Element::BF16, true>::run(plan, job);
  with_element<TermByTerm>(job.types.element[kLeft], plan, job);
}
