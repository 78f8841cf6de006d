// A sparse matrix or its transpose times a table, and dots on its entries. With so little to do for each
// entry, listing a chunk's coordinates would take as long as the rest. So these loops read them where they
// lie.

template <Element Type, class Ring>
class DirectSums : IndexedTerms<Type, Ring> {
  using Terms = IndexedTerms<Type, Ring>;
  using Terms::multiply, Terms::start_of, Terms::kParts, Terms::kLanes;
  using typename Terms::E, typename Terms::Item, typename Terms::Real, typename Terms::V, typename Terms::One;

 public:
  // Whether the coordinates were in range, or nothing for a step of another kind.
  static std::optional<bool> try_run(const IndexedJob& job) {
    return job.plan.step.coordinates.back().is_wide ? try_with<int64_t>(job) : try_with<int32_t>(job);
  }

 private:
  template <class Index>
  static std::optional<bool> try_with(const IndexedJob& job) {
    const IndexedPlan& plan = job.plan;
    using ByVector = VectorSums<Type, Ring, Index>;
    if (plan.axis_of_vector >= 0 && plan.way == IndexedPlan::ByRows) return ByVector::multiply_vector(job);
    if (plan.axis_of_vector >= 0 && plan.way == IndexedPlan::Apart) return ByVector::scatter_vector(job);
    if constexpr (Ring::kIsPlain && std::is_floating_point_v<Real>) {
      if (plan.picks_rows_of_table || (plan.factor_by_rows >= 0 && plan.way != IndexedPlan::Scatter))
        return run_blocks<Index>(job);
    }
    return std::nullopt;
  }

  template <class Index>
  static bool run_blocks(const IndexedJob& job) {
    const int64_t rows = job.plan.rows_at_once;
    for (IndexedJob block = job; block.range.begin < job.range.end; block.range.begin = block.range.end) {
      block.range.end = block.range.begin + std::min(rows, job.range.end - block.range.begin);
      if (!run_strips<Index>(block)) return false;
    }
    return true;
  }

  template <class Index>
  static bool run_strips(const IndexedJob& job) {
    const IndexedPlan& plan = job.plan;
    const int64_t width = plan.step.dense_sizes[plan.inner];
    bool is_valid = true;
    const auto goes_on = [&] { return is_valid && !(job.watch && job.watch->should_stop()); };
    for (int64_t turn = 0; turn < plan.turns() && goes_on(); ++turn) {
      if (Terms::takes_heads_at(turn, plan)) {
        is_valid = Terms::with_strip_of_heads(width, [&]<int Vectors, bool IsNarrow>() {
          return multiply_strip<Index, Vectors, IsNarrow, true>(job, turn, 0);
        });
        turn += kHeadsAtOnce - 1;
        continue;
      }
      Terms::for_each_strip(width, [&]<int Vectors, bool IsNarrow>(int64_t column) {
        if (goes_on()) is_valid = run_strip<Index, Vectors, IsNarrow>(job, turn, column);
      });
    }
    return is_valid;
  }

  template <class Index, int Vectors, bool IsNarrow>
  static bool run_strip(const IndexedJob& job, int64_t turn, int64_t column) {
    if constexpr (Type == Element::F32) {
      if (job.plan.step.table_type == Element::BF16)
        return multiply_strip<Index, Vectors, IsNarrow, false, Element::BF16>(job, turn, column);
      if (job.plan.step.table_type == Element::F16)
        return multiply_strip<Index, Vectors, IsNarrow, false, Element::F16>(job, turn, column);
    }
    if (job.plan.picks_rows_of_table) return multiply_strip<Index, Vectors, IsNarrow>(job, turn, column);
    if (job.plan.way == IndexedPlan::Apart) return scatter_strip<Index, Vectors, IsNarrow>(job, column);
    return sample_strip<Index, Vectors, IsNarrow>(job, column);
  }

  // A strip of the table whose rows the entries pick, and the entries' weights.
  template <class Index, int Vectors, bool IsNarrow, bool IsAcrossHeads = false, Element Stored = Type>
  struct Picks : Terms::template Strip<Vectors, IsNarrow, IsAcrossHeads, Stored> {
    using Strip = typename Terms::template Strip<Vectors, IsNarrow, IsAcrossHeads, Stored>;
    using Picked = typename Strip::Item;
    // How many entries early a row is fetched, as measured on Zen 5. Only the loop that sums rows
    // has a register to spare for a choice.
    static constexpr int kLines = ceil_div(Vectors * sizeof(V), kLineBytes),
                         kNear = std::max(64 / kLines, 12), kFar = 256 / (kLines + 3);
    static constexpr Item kOne = {{1}};

    FE_INLINE Picks(const IndexedPlan& plan, const IndexedTensor& table, int64_t turn, int64_t column,
                    bool fetches_far = false)
        : Strip(table, plan),
          picks(reinterpret_cast<const Index*>(plan.step.coordinates.back().data)),
          rows(Terms::template start_of<Picked>(table, plan, turn) + column),
          pitch(table.along_coordinates.back()),
          size(plan.step.coordinates.back().size),
          ahead(fetches_far ? kFar : kNear),
          end_of_fetches(plan.fetches_ahead ? plan.step.entries - ahead : 0) {
      if (plan.scalars.empty()) return;
      const IndexedTensor& factor = plan.step.factors[plan.scalars[0]];
      weights = start_of(factor, plan, turn);
      weight_step = factor.along_entries;
      next_head = Strip(factor, plan).head_step;
    }

    // From now on, the rows are read from there.
    FE_INLINE void pack(Picked* to) {
      for (uint64_t row = 0; row < size; ++row) {
        FE_UNROLL
        for (int v = 0; v < Vectors; ++v)
          Elements<Stored>::store(to + (row * Vectors + v) * kLanes,
                                  this->load(rows + int64_t(row) * pitch, v));
      }
      rows = to;
      pitch = Vectors * kLanes;
      end_of_fetches = 0;
      this->overlap = 0;  // the lanes that two vectors share are there twice
    }

    FE_INLINE bool is_in_range(int64_t entry) const { return uint64_t(int64_t(picks[entry])) < size; }
    FE_INLINE Picked* row_of(int64_t entry) const {
      if (entry < end_of_fetches) [[likely]]
        this->prefetch(rows + int64_t(std::min<uint64_t>(picks[entry + ahead], size)) * pitch);
      return rows + picks[entry] * pitch;
    }
    FE_INLINE const Item* weight_of(int64_t entry, int v = 0) const {
      return weights + entry * weight_step + Strip::head_of(v) * next_head;
    }

    const Index* picks;
    Picked* rows;
    const Item* weights = &kOne;
    int64_t pitch, weight_step = 0, next_head = 0;
    uint64_t size;
    int64_t ahead, end_of_fetches;
  };

  // Calls visit(own, entry) for the job's entries, with the strip of their row in `by_rows` in registers.
  template <int Vectors, class Strip, class Visit>
  static FE_INLINE bool with_own_rows(const IndexedJob& job, Strip& strip, int64_t column,
                                      const Visit& visit) {
    const IndexedStep& step = job.plan.step;
    const IndexedTensor& by_rows = step.factors[job.plan.factor_by_rows];
    const Coordinates pointers = step.coordinates[0];
    const Item* const own_rows = start_of(by_rows, job.plan, 0) + column;
    const int64_t entries = step.entries, pitch = by_rows.along_coordinates[0];
    return strip.run_at_its_width([&]() FE_INLINE_LAMBDA {
      int64_t entry = pointers[job.range.begin];
      for (int64_t row = job.range.begin, last_row = job.range.end; row < last_row; ++row) {
        const int64_t end = pointers[row + 1];
        if (entry < 0 || end < entry || end > entries) return false;
        V own[Vectors];
        FE_UNROLL
        for (int v = 0; v < Vectors; ++v) own[v] = strip.load(own_rows + row * pitch, v);
        for (; entry < end; ++entry) {
          if (!strip.is_in_range(entry)) return false;
          visit(own, entry);
        }
      }
      return true;
    });
  }

  // Each entry gets the dot of its row in one table and its pick from another. A strip adds its part of that.
  template <class Index, int Vectors, bool IsNarrow>
  static __attribute__((noinline)) bool sample_strip(const IndexedJob& job, int64_t column) {
    const IndexedPlan& plan = job.plan;
    const IndexedStep& step = plan.step;
    Picks<Index, Vectors, IsNarrow> strip(
        plan, step.factors[plan.vectors[0] + plan.vectors[1] - plan.factor_by_rows], 0, column);
    Item* const result = start_of(step.result, plan, 0);
    const bool is_last = column + Vectors * kLanes >= step.dense_sizes[plan.inner];
    return with_own_rows<Vectors>(job, strip, column, [&](const V* own, int64_t entry) FE_INLINE_LAMBDA {
      const Item* const picked = strip.row_of(entry);
      V sum = {};
      FE_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sum += strip.without_overlap(multiply(own[v], strip.load(picked, v)), v);
      Real parts[kParts];
      add_across<Ring, kParts, 1>(&sum, parts);
      const One dot = column == 0 ? read<One>(parts) : read<One>(parts) + E::load_one(result + entry);
      write(result + entry, is_last ? multiply(E::load_one(strip.weight_of(entry)), dot) : dot);
    });
  }

  // Each entry adds its row of a table to its pick from the result.
  template <class Index, int Vectors, bool IsNarrow>
  static __attribute__((noinline)) bool scatter_strip(const IndexedJob& job, int64_t column) {
    Picks<Index, Vectors, IsNarrow> strip(job.plan, job.plan.step.result, 0, column);
    return with_own_rows<Vectors>(job, strip, column, [&](const V* own, int64_t entry) FE_INLINE_LAMBDA {
      Item* const picked = strip.row_of(entry);
      const V weight = E::broadcast(strip.weight_of(entry));
      V sums[Vectors];
      FE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[v] = strip.load(picked, v) + multiply(weight, own[v]);
      FE_UNROLL
      for (int v = 0; v < Vectors; ++v) strip.store(picked, v, sums[v]);
    });
  }

  // Sums the next chunk of a row, and moves `entry` on. A row in one long sum would round worse.
  // add_entry(sums, entry) adds to `Count` sums, and is false for an index out of range.
  template <int Count, class AddEntry>
  static FE_INLINE bool sum_chunk(uint64_t& entry, uint64_t end_of_row, V* totals,
                                  const AddEntry& add_entry) {
    // An addition waits for the one before it, so where there are few sums, the entries take turns in
    // several. In a short row, one more loop's mispredicted end would cost more than that saves.
    constexpr int kTurns = std::max(4 / Count, 1), kLeastForTurns = 24;
    const uint64_t end = std::min<uint64_t>(end_of_row, entry + kChunk);
    V sums[kTurns * Count];
    FE_UNROLL
    for (V& sum : sums) sum = V{};
    if (kTurns > 1 && entry + kLeastForTurns <= end) {
      for (; entry + kTurns <= end; entry += kTurns) {
        FE_UNROLL
        for (int turn = 0; turn < kTurns; ++turn) {
          if (!add_entry(sums + turn * Count, entry + turn)) return false;
        }
      }
      FE_UNROLL
      for (int n = Count; n < kTurns * Count; ++n) sums[n % Count] += sums[n];
    }
    for (; entry < end; ++entry) {
      if (!add_entry(sums, entry)) return false;
    }
    FE_UNROLL
    for (int n = 0; n < Count; ++n) totals[n] = sums[n];
    return true;
  }

  template <class Index, int Vectors, bool IsNarrow, bool IsAcrossHeads = false, Element Stored = Type>
  static __attribute__((noinline)) bool multiply_strip(const IndexedJob& job, int64_t turn, int64_t column) {
    constexpr int kRowsAhead = 16;
    const IndexedPlan& plan = job.plan;
    const IndexedStep& step = plan.step;
    Picks<Index, Vectors, IsNarrow, IsAcrossHeads, Stored> picks(plan, step.factors[plan.vectors[0]], turn,
                                                                 column, plan.fetches_far);
    const Scratch packed(Scratch::Packing, plan.packs_table ? picks.size * Vectors * sizeof(V) : 0);
    if (packed.data()) picks.pack(reinterpret_cast<decltype(picks.rows)>(packed.data()));
    const Coordinates pointers = step.coordinates[0];
    Item* const result = start_of(step.result, plan, turn) + column;
    const uint64_t entries = step.entries;
    const int64_t result_pitch = step.result.along_coordinates[0];
    const typename Terms::template Strip<Vectors, IsNarrow, IsAcrossHeads> of_result(step.result, plan);
    const auto add_rows = [&]() FE_INLINE_LAMBDA {
      const auto add_entry = [&](V* sum, int64_t entry) FE_INLINE_LAMBDA {
        if (!picks.is_in_range(entry)) [[unlikely]]
          return false;
        const auto* const row = picks.row_of(entry);
        FE_UNROLL
        for (int v = 0; v < Vectors; ++v)
          sum[v] += multiply(E::broadcast(picks.weight_of(entry, v)), picks.load(row, v));
        return true;
      };
      uint64_t entry = pointers[job.range.begin];
      for (int64_t row = job.range.begin, last_row = job.range.end; row < last_row; ++row) {
        const uint64_t end = pointers[row + 1];
        if (end < entry || end > entries) return false;
        Item* const to = result + row * result_pitch;
        for (bool is_first = true; is_first || entry < end; is_first = false) {
          V sums[Vectors];
          if (!sum_chunk<Vectors>(entry, end, sums, add_entry)) return false;
          FE_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[v] = is_first ? sums[v] : sums[v] + of_result.load(to, v);
          FE_UNROLL
          for (int v = 0; v < Vectors; ++v) of_result.store(to, v, sums[v]);
          of_result.template prefetch<true>(to + kRowsAhead * result_pitch);
        }
      }
      return true;
    };
    if (Vectors > 2 || picks.end_of_fetches > 0 || picks.weight_step != 1)
      return picks.run_at_its_width(add_rows);
    // The commonest narrow loop is compiled again with these as constants, and so keeps all in registers.
    picks.end_of_fetches = INT64_MIN;
    picks.weight_step = 1;
    return picks.run_at_its_width(add_rows);
  }
};
