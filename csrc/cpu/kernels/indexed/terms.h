// What all the loops of an indexed step do with their terms.

template <Element Type, class Ring>
struct IndexedTerms {
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;
  using V = typename E::V;
  using One = typename E::One;
  static constexpr int kParts = E::kParts, kLanes = E::kLanes;
  static constexpr Real kZero = Ring::template kZero<Real>;
  static constexpr int kMostVectors = kMostStripVectors / (kHasWideVectors ? 1 : kParts);

  template <class Number>
  static FE_INLINE Number multiply(Number a, Number b) {
    if constexpr (kParts == 2)
      return shuffle<Blocks<1, 0>>(a, a) * b + shuffle<Blocks<1, 1>>(a, a) * times_i(b);
    else
      return Ring::multiply(a, b);
  }

  // The others become the empty sum.
  static FE_INLINE V first_lanes(V v, int64_t count) {
    using Position = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
    return lane_positions<Vector<Position>, kParts>() < Position(count) ? v : repeat<V>(kZero);
  }

  // Sums the next chunk of a row, and moves `entry` on. A row in one long sum would round worse.
  // add_entry(sums, entry) adds to `Count` sums, and is false for an index out of range.
  template <int Count, class Sum, class AddEntry>
  static FE_INLINE bool sum_chunk(uint64_t& entry, uint64_t end_of_row, Sum zero, Sum* totals,
                                  const AddEntry& add_entry) {
    // An addition waits for the one before it, so where there are few sums, the entries take turns in
    // several.
    constexpr int kTurns = std::max(4 / Count, 1);
    const uint64_t end = std::min<uint64_t>(end_of_row, entry + kChunk);
    Sum sums[kTurns * Count];
    FE_UNROLL
    for (Sum& sum : sums) sum = zero;
    if (kTurns > 1 && entry + 2 * kTurns <= end) {
      for (; entry + kTurns <= end; entry += kTurns) {
        FE_UNROLL
        for (int turn = 0; turn < kTurns; ++turn) {
          if (!add_entry(sums + turn * Count, entry + turn)) return false;
        }
      }
      FE_UNROLL
      for (int n = Count; n < kTurns * Count; ++n) sums[n % Count] = Ring::add(sums[n % Count], sums[n]);
    }
    for (; entry < end; ++entry) {
      if (!add_entry(sums, entry)) return false;
    }
    FE_UNROLL
    for (int n = 0; n < Count; ++n) totals[n] = sums[n];
    return true;
  }

  // At one index of the outer dimensions.
  template <class Stored = Item>
  static Stored* start_of(const IndexedTensor& tensor, const IndexedPlan& plan, int64_t turn) {
    Stored* start = reinterpret_cast<Stored*>(tensor.data);
    for (int dim : plan.outer) {
      start += turn % plan.step.dense_sizes[dim] * tensor.along_dense[dim];
      turn /= plan.step.dense_sizes[dim];
    }
    return start;
  }

  static constexpr int kMostVectorsOfHead = kMostVectors / kHeadsAtOnce;
  static bool takes_heads_at(int64_t turn, const IndexedPlan& plan) {
    const IndexedStep& step = plan.step;
    if (plan.outer.empty() || plan.vectors.size() != 1 || plan.keeps_heads_apart ||
        step.dense_sizes[plan.inner] > kMostVectorsOfHead * kLanes ||
        step.result.along_dense[plan.inner] == 0 || step.result.along_dense[plan.outer[0]] == 0)
      return false;
    const int64_t heads = step.dense_sizes[plan.outer[0]];
    return turn % heads + kHeadsAtOnce <= heads;
  }

  // Calls visit<vectors of all the heads, whether each one's last is narrow>().
  template <class Visit>
  static FE_INLINE auto with_strip_of_heads(int64_t width, const Visit& visit) {
    const auto with = [&]<int Vectors>() {
      return width % kLanes == 0 ? visit.template operator()<Vectors, false>()
                                 : visit.template operator()<Vectors, true>();
    };
    return width <= kLanes ? with.template operator()<kHeadsAtOnce>()
                           : with.template operator()<kMostVectors>();
  }

  // The part of a tensor's row that is worked on at once: some vectors along it, or those of some heads.
  template <int Vectors, bool IsNarrow, bool IsAcrossHeads = false, Element Stored = Type>
  struct Strip {
    using Item = typename Elements<Stored>::Item;
    static constexpr int kVectorsOfHead = IsAcrossHeads ? Vectors / kHeadsAtOnce : Vectors;

    FE_INLINE Strip(const IndexedTensor& tensor, const IndexedPlan& plan)
        : head_step(IsAcrossHeads ? tensor.along_dense[plan.outer[0]] : 0),
          narrow(IsNarrow ? plan.step.dense_sizes[plan.inner] % kLanes : 0) {}

    static constexpr int head_of(int v) { return v / kVectorsOfHead; }
    static constexpr int column_of(int v) { return v % kVectorsOfHead * kLanes; }
    static constexpr bool is_narrow(int v) { return IsNarrow && head_of(v + 1) > head_of(v); }
    FE_INLINE int64_t offset(int v) const { return head_of(v) * head_step + column_of(v); }

    FE_INLINE V load(const Item* row, int v) const {
      return is_narrow(v) ? narrow.load(row + offset(v)) : Elements<Stored>::load(row + offset(v));
    }
    FE_INLINE void store(Item* row, int v, V value) const {
      is_narrow(v) ? narrow.store(row + offset(v), value) : Elements<Stored>::store(row + offset(v), value);
    }
    template <bool ToWrite = false>
    FE_INLINE void prefetch(const Item* row) const {
      FE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (column_of(v) * sizeof(Item) % kLineBytes == 0) __builtin_prefetch(row + offset(v), ToWrite);
      }
    }

    int64_t head_step;
    FirstElements<Stored> narrow;
  };

  // Calls visit<vectors, whether the last is narrow>(first column) for strips that fit the registers.
  template <class Visit>
  static FE_INLINE void for_each_strip(int64_t width, const Visit& visit) {
    int64_t column = 0;
    const auto while_they_fit = [&]<int Vectors>() {
      for (; column + Vectors * kLanes <= width; column += Vectors * kLanes)
        visit.template operator()<Vectors, false>(column);
    };
    while_they_fit.template operator()<kMostVectors>();
    while_they_fit.template operator()<4>();
    if (width % kLanes == 0) {
      while_they_fit.template operator()<2>();
      return while_they_fit.template operator()<1>();
    }
    switch (ceil_div(width - column, kLanes)) {
      case 1: return visit.template operator()<1, true>(column);
      case 2: return visit.template operator()<2, true>(column);
      case 3: return visit.template operator()<3, true>(column);
      default: return visit.template operator()<4, true>(column);
    }
  }
};
