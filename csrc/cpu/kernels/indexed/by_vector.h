// A sparse matrix or its transpose times a vector. These loops read the coordinates where they lie.

template <Element Type, class Ring, class Index>
class VectorSums : IndexedTerms<Type, Ring> {
  using Terms = IndexedTerms<Type, Ring>;
  using Terms::multiply, Terms::kParts, Terms::kLanes, Terms::kZero;
  using typename Terms::E, typename Terms::Item, typename Terms::Real, typename Terms::V, typename Terms::One;

 public:
  // Blocks of rows begin at fixed places, so that no sum depends on where a thread began.
  static bool multiply_vector(const IndexedJob& job) {
    const IndexedStep& step = job.plan.step;
    const Coordinates& pointers = step.coordinates[0];
    for (int64_t row = job.range.begin; row < job.range.end;) {
      const int64_t first = row / kRowsInBlock * kRowsInBlock,
                    end = std::min(first + kRowsInBlock, pointers.size);
      const Range rows = {row, std::min(end, job.range.end)};
      if (!MatrixAndVector(step).are_in_range(rows)) return false;
      const auto sum = is_mostly_empty(pointers, {first, end})         ? sum_rare_rows
                       : has_short_ragged_rows(pointers, {first, end}) ? sum_ragged_rows
                                                                       : sum_row_by_row;
      if (!sum(step, rows)) return false;
      row = rows.end;
    }
    return true;
  }

  // The same where the result's coordinate is not compressed.
  static bool scatter_vector(const IndexedJob& job) {
    const IndexedStep& step = job.plan.step;
    const Coordinates written = step.coordinates[job.plan.axis_of_vector],
                      summed = step.coordinates[1 - job.plan.axis_of_vector];
    const MatrixAndVector of(step);
    const auto add_entry = [=](uint64_t entry, One factor) FE_INLINE_LAMBDA {
      const uint64_t place = int64_t(reinterpret_cast<const Index*>(written.data)[entry]);
      if (place >= uint64_t(written.size)) [[unlikely]]
        return false;
      write(of.result + place,
            Ring::add(E::load_one(of.result + place), multiply(E::load_one(of.values + entry), factor)));
      return true;
    };
    const Range range = job.range;
    if (!step.is_compressed) {
      for (int64_t entry = range.begin; entry < range.end; ++entry) {
        const uint64_t place = int64_t(reinterpret_cast<const Index*>(summed.data)[entry]);
        if (place >= uint64_t(summed.size) || !add_entry(entry, E::load_one(of.vector + place))) return false;
      }
      return true;
    }
    for (int64_t line = range.begin; line < range.end;) {
      const Range block = {line, std::min(line + kRowsInBlock, range.end)};
      uint64_t entry = summed[block.begin];
      const uint64_t last = summed[block.end];
      if (entry > last || last > of.entries) return false;
      if (last - entry <= kMostSpread) {
        Item factors[kMostSpread + kLanes];
        if (!spread_over_entries(of, block, factors)) return false;
        for (const Item* factor = factors; entry < last; ++entry) {
          if (!add_entry(entry, E::load_one(factor++))) return false;
        }
        line = block.end;
      }
      for (; line < block.end; ++line) {
        const uint64_t end = summed[line + 1];
        if (end < entry || end > last) return false;
        for (const One factor = E::load_one(of.vector + line); entry < end; ++entry) {
          if (!add_entry(entry, factor)) return false;
        }
      }
    }
    return true;
  }

 private:
  static constexpr int kAtOnce = kParts == 1 && std::is_floating_point_v<Real> ? std::min(kLanes, 4) : 1;
  using Products = Vector<Real, kAtOnce * kParts>;

  // A matrix in compressed rows, and the vector that it multiplies.
  struct MatrixAndVector {
    FE_INLINE explicit MatrixAndVector(const IndexedStep& step)
        : pointers(step.coordinates[0]),
          columns(reinterpret_cast<const Index*>(step.coordinates[1].data)),
          values(reinterpret_cast<Item*>(step.factors[0].data)),
          vector(reinterpret_cast<Item*>(step.factors[1].data)),
          result(reinterpret_cast<Item*>(step.result.data)),
          size(step.coordinates[1].size),
          entries(step.entries) {}

    // Of the rows' first and last pointers, and of all the columns between those.
    FE_INLINE bool are_in_range(Range rows) const {
      using Unsigned = std::make_unsigned_t<Index>;
      const uint64_t first = pointers[rows.begin], last = pointers[rows.end];
      if (first > last || last > entries) return false;
      Vector<Unsigned> greatest = {};
      uint64_t entry = first;
      for (; entry + kWidth<Index> <= last; entry += kWidth<Index>) {
        const auto found = read<Vector<Unsigned>>(columns + entry);
        greatest = found > greatest ? found : greatest;
      }
      Unsigned most = 0;
      for (; entry < last; ++entry) most = std::max<Unsigned>(most, columns[entry]);
      for (int lane = 0; lane < kWidth<Index>; ++lane) most = std::max(most, Unsigned(greatest[lane]));
      return first == last || (Index(most) >= 0 && most < size);
    }
    FE_INLINE One product(uint64_t entry) const {
      return multiply(E::load_one(values + entry), E::load_one(vector + columns[entry]));
    }
    // Loads bound these loops, so neighbours share those of their values, and of 32-bit columns.
    FE_INLINE Products products(uint64_t entry) const {
      if constexpr (kAtOnce == 1) {
        return product(entry);
      } else {
        const auto picked = [&]<int... Lane>(std::integer_sequence<int, Lane...>) FE_INLINE_LAMBDA {
          return Products{E::load_one(vector + column_in_pair(entry + Lane / 2 * 2, Lane % 2))...};
        };
        return multiply(read<Products>(values + entry), picked(std::make_integer_sequence<int, kAtOnce>()));
      }
    }
    FE_INLINE uint64_t column_in_pair(uint64_t pair, int which) const {
      static_assert(std::endian::native == std::endian::little);
      if constexpr (sizeof(Index) == 8) return columns[pair + which];
      uint64_t both = read<uint64_t>(columns + pair);
      asm("" : "+r"(both));  // or GCC loads each half by itself
      return uint32_t(both >> 32 * which);
    }

    Coordinates pointers;
    const Index* columns;
    const Item *values, *vector;
    Item* result;
    uint64_t size, entries;
  };

  static constexpr int64_t kRowsInBlock = 128,
                           kMostListed = 8 * kRowsInBlock;  // entries of a block of short rows

  // Where each row of a block with few entries begins, counted from its first entry. More rows follow, empty.
  struct Starts {
    // False unless the pointers ascend.
    FE_INLINE bool read_from(const Coordinates& pointers, Range rows) {
      const bool ascend = pointers.is_wide ? list<int64_t>(pointers, rows) : list<int32_t>(pointers, rows);
      const int64_t count = rows.end - rows.begin;
      write(of_row + count, repeat<Vector<uint32_t>>(uint32_t(pointers[rows.end] - pointers[rows.begin])));
      return ascend;
    }

    template <class Pointer>
    FE_INLINE bool list(const Coordinates& pointers, Range rows) {
      constexpr int kPointers = kWidth<Pointer>;
      const Pointer* const all = reinterpret_cast<const Pointer*>(pointers.data);
      const bool are_adjacent = !pointers.is_counted && pointers.stride == 1;
      const uint32_t first = pointers[rows.begin];
      Vector<Pointer> descents = {};
      int64_t row = rows.begin;
      for (; are_adjacent && row + kPointers <= rows.end; row += kPointers) {
        const auto found = read<Vector<Pointer>>(all + row);
        descents |= read<Vector<Pointer>>(all + row + 1) < found;
        write(of_row + (row - rows.begin),
              __builtin_convertvector(found, Vector<uint32_t, kPointers>) - first);
      }
      Pointer descends = 0;
      for (; row < rows.end; ++row) {
        descends |= pointers[row + 1] < pointers[row];
        of_row[row - rows.begin] = pointers[row] - first;
      }
      for (int lane = 0; lane < kPointers; ++lane) descends |= descents[lane];
      return !descends;
    }

    uint32_t of_row[kRowsInBlock + kWidth<uint32_t>];
  };

  // Lists for each entry the element of the vector that its row has, so that no loop ends with a short row.
  static constexpr int64_t kMostSpread = 3 * kRowsInBlock;
  static FE_INLINE bool spread_over_entries(const MatrixAndVector& of, Range rows, Item* factors) {
    Starts starts;
    if (!starts.read_from(of.pointers, rows)) return false;
    for (int64_t row = 0, count = rows.end - rows.begin; starts.of_row[row] < starts.of_row[count]; ++row) {
      uint32_t entry = starts.of_row[row];
      do E::store(factors + entry, E::broadcast(of.vector + rows.begin + row));
      while ((entry += kLanes) < starts.of_row[row + 1]);
    }
    return true;
  }

  static FE_INLINE bool is_mostly_empty(const Coordinates& pointers, Range block) {
    constexpr int64_t kLeastRowsForEntry = 4;
    return uint64_t(pointers[block.end]) - pointers[block.begin] <
           uint64_t(block.end - block.begin) / kLeastRowsForEntry;
  }

  // Each entry finds its row by a binary search without branches.
  static __attribute__((noinline)) bool sum_rare_rows(const IndexedStep& step, const Range rows) {
    const MatrixAndVector of(step);
    Starts starts;
    if (!starts.read_from(of.pointers, rows)) return false;
    clear_indexed_result(step, rows);
    Item* const result = of.result + rows.begin;
    const int64_t count = rows.end - rows.begin, first = of.pointers[rows.begin];
    for (uint32_t entry = 0; entry < starts.of_row[count]; ++entry) {
      int64_t row = 0;
      for (int64_t half, rest = count; rest > 1; rest -= half) {
        half = rest / 2;
        row += starts.of_row[row + half] <= entry ? half : 0;
      }
      write(result + row, Ring::add(E::load_one(result + row), of.product(first + entry)));
    }
    return true;
  }

  // By a glance. Rows of one length, as in a stencil, are easy to predict.
  static FE_INLINE bool has_short_ragged_rows(const Coordinates& pointers, Range block) {
    constexpr int64_t kSampled = 4;
    const uint64_t start = pointers[block.begin];
    if (block.end - block.begin <= kSampled || pointers[block.end] - start > kMostListed) return false;
    const uint64_t length = pointers[block.begin + 1] - start;
    bool differs = false;
    for (int64_t row = 2; row <= kSampled; ++row)
      differs |= pointers[block.begin + row] != int64_t(start + row * length);
    return differs;
  }

  // The processor cannot predict where short rows end. So their products are listed first, and then each row
  // takes its own by a mask.
  static __attribute__((noinline)) bool sum_ragged_rows(const IndexedStep& step, const Range rows) {
    const MatrixAndVector of(step);
    const uint64_t first = of.pointers[rows.begin], last = of.pointers[rows.end];
    Starts starts;
    if (last - first > kMostListed || !starts.read_from(of.pointers, rows)) return false;
    Item products[kMostListed + kLanes];
    uint64_t entry = first;
    _Pragma("GCC unroll 2") for (; entry + kAtOnce <= last; entry += kAtOnce) {
      write(products + (entry - first), of.products(entry));
    }
    for (; entry < last; ++entry) write(products + (entry - first), of.product(entry));
    E::store(products + (last - first), V{});
    int64_t begin = 0;
    for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
      V sums[kLanes];
      FE_UNROLL
      for (int n = 0; n < kLanes; ++n) {
        const int64_t end = starts.of_row[row - rows.begin + n + 1];
        sums[n] = Terms::first_lanes(E::load(products + begin), end - begin);
        for (begin += kLanes; __builtin_expect(begin < end, false); begin += kLanes)
          sums[n] = Ring::add(sums[n], Terms::first_lanes(E::load(products + begin), end - begin));
        begin = end;
      }
      Real each[kLanes * kParts];
      add_across<Ring, kParts, kLanes>(sums, each);
      const V totals = Ring::add(repeat<V>(kZero), read<V>(each));
      if (row + kLanes <= rows.end)
        E::store(of.result + row, totals);
      else
        FirstElements<Type>(rows.end - row).store(of.result + row, totals);
    }
    return true;
  }

  // The usual pointers are read without asking, for each row, what they are.
  static bool sum_row_by_row(const IndexedStep& step, Range rows) {
    const Coordinates& pointers = step.coordinates[0];
    if (pointers.is_counted || pointers.stride != 1 || pointers.is_wide != (sizeof(Index) == 8))
      return sum_rows(step, pointers, rows);
    return sum_rows(step, reinterpret_cast<const Index*>(pointers.data), rows);
  }

  template <class Pointers>
  static __attribute__((noinline)) bool sum_rows(const IndexedStep& step, const Pointers pointers,
                                                 const Range rows) {
    const MatrixAndVector of(step);
    uint64_t entry = pointers[rows.begin];
    const uint64_t last = pointers[rows.end];
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const uint64_t end = pointers[row + 1];
      if (end > last) return false;
      One sum = read<One>(std::array<Real, kParts>{kZero}.data());
      if (end - entry >= kGroup) {
        if (end < entry) return false;
        do sum = Ring::add(sum, sum_groups(of, entry, std::min(end, entry + kChunk)));
        while (end - entry >= kGroup);
      }
      FE_UNROLL
      for (int n = 0; n < kGroup - 1; ++n) {
        if (entry == end) break;
        sum = Ring::add(sum, of.product(entry++));
      }
      write(of.result + row, sum);
    }
    return true;
  }

  // The entries of a group add to sums of their own, since an addition waits for the one before it.
  static constexpr int kGroup = kAtOnce > 1 ? 8 : 4;

  // Moves `entry` past the whole groups before `end`. There has to be one.
  static FE_INLINE One sum_groups(const MatrixAndVector& of, uint64_t& entry, uint64_t end) {
    constexpr int kSums = kGroup / kAtOnce;
    Products sums[kSums];
    FE_UNROLL
    for (int n = 0; n < kSums; ++n) sums[n] = of.products(entry + n * kAtOnce);
    for (entry += kGroup; entry + kGroup <= end; entry += kGroup) {
      FE_UNROLL
      for (int n = 0; n < kSums; ++n) sums[n] = Ring::add(sums[n], of.products(entry + n * kAtOnce));
    }
    FE_UNROLL
    for (int n = 1; n < kSums; ++n) sums[0] = Ring::add(sums[0], sums[n]);
    if constexpr (kAtOnce == 1) {
      return sums[0];
    } else {
      Real total;
      add_across<Ring, 1, 1>(sums, &total);
      return total;
    }
  }
};
