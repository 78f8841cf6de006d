// What all the loops of an indexed step do with their terms.

template <Element Type, class Ring>
struct IndexedTerms {
  using Item = typename Elements<Type>::Item;
  using Real = typename Elements<Type>::Real;
  using V = typename Elements<Type>::V;
  static constexpr int kParts = Elements<Type>::kParts, kLanes = Elements<Type>::kLanes;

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
    return lane_positions<Vector<Position>, kParts>() < Position(count)
               ? v
               : repeat<V>(Ring::template kZero<Real>);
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

  // Narrow heads go together, so that the entries are read once for all of them. Heads are the indices of the
  // first outer dimension, and each takes one vector.
  static constexpr int kHeadsAtOnce = 4;
  static bool takes_heads_at(int64_t turn, const IndexedPlan& plan) {
    const IndexedStep& step = plan.step;
    if (plan.outer.empty() || plan.vectors.size() != 1 || step.dense_sizes[plan.inner] > kLanes ||
        step.result.along_dense[plan.inner] == 0 || step.result.along_dense[plan.outer[0]] == 0)
      return false;
    const int64_t heads = step.dense_sizes[plan.outer[0]];
    return turn % heads + kHeadsAtOnce <= heads;
  }

  // The part of a tensor's row that is worked on at once: some vectors along it, or one of each head.
  template <int Vectors, bool IsNarrow, bool IsAcrossHeads = false, Element Stored = Type>
  struct Strip {
    using Item = typename Elements<Stored>::Item;

    FE_INLINE Strip(const IndexedTensor& tensor, const IndexedPlan& plan)
        : head_step(IsAcrossHeads ? tensor.along_dense[plan.outer[0]] : 0),
          narrow(IsNarrow ? plan.step.dense_sizes[plan.inner] % kLanes : 0) {}

    static constexpr bool is_narrow(int v) { return IsNarrow && (IsAcrossHeads || v == Vectors - 1); }
    FE_INLINE int64_t offset(int v) const { return v * (IsAcrossHeads ? head_step : kLanes); }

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
        if (IsAcrossHeads || v * kLanes * sizeof(Item) % kLineBytes == 0)
          __builtin_prefetch(row + offset(v), ToWrite);
      }
    }

    int64_t head_step;
    FirstElements<Stored> narrow;
  };

  // Calls visit<vectors, whether the last is narrow>(first column) for strips that fit the registers.
  template <class Visit>
  static FE_INLINE void for_each_strip(int64_t width, const Visit& visit) {
    constexpr int kMostVectors = kHasWideVectors || kParts == 1 ? 8 : 4;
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
