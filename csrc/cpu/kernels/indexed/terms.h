// What all the loops of an indexed step do with their terms.

template <Element Type, class Ring>
struct IndexedTerms {
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;
  using V = typename E::V;
  using One = typename E::One;
  using Position = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;  // of a lane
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
    return lane_positions<Vector<Position>, kParts>() < Position(count) ? v : repeat<V>(kZero);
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

  // Fewer bytes than a vector has, and whole words. On AMD, a store with a mask takes several times as long.
  static FE_INLINE void write_in_pieces(void* to, V value, size_t bytes) {
    size_t done = 0;
    FE_UNROLL
    for (size_t piece = sizeof(V) / 2; piece >= 4; piece /= 2) {
      if (!(bytes & piece)) continue;
      __builtin_memcpy(static_cast<char*>(to) + done, reinterpret_cast<const char*>(&value) + done, piece);
      done += piece;
    }
  }

  // The part of a tensor's row that is worked on at once: some vectors along it, or those of some heads.
  template <int Vectors, bool IsNarrow, bool IsAcrossHeads = false, Element Stored = Type>
  struct Strip {
    using Item = typename Elements<Stored>::Item;
    static constexpr int kVectorsOfHead = IsAcrossHeads ? Vectors / kHeadsAtOnce : Vectors;

    // Masks are slow below AVX-512. There a narrow last vector moves back instead, and overlaps the one
    // before it. So whoever adds to a strip reads all of it first.
    static constexpr bool kOverlaps = IsNarrow && kVectorsOfHead > 1 && !kHasWideVectors;
    static constexpr bool kMayFitHalf = IsNarrow && Vectors == 1 && Stored == Type && kHasMasks;

    FE_INLINE Strip(const IndexedTensor& tensor, const IndexedPlan& plan)
        : head_step(IsAcrossHeads ? tensor.along_dense[plan.outer[0]] : 0),
          narrow(IsNarrow ? (plan.step.dense_sizes[plan.inner] - 1) % kLanes + 1 : 0),
          overlap(kOverlaps ? kLanes - narrow.count : 0),
          straddles(kOverlaps || plan.straddles_lines(tensor, sizeof(Item))) {}

    static constexpr int head_of(int v) { return v / kVectorsOfHead; }
    static constexpr int column_of(int v) { return v % kVectorsOfHead * kLanes; }
    static constexpr bool is_narrow(int v) { return IsNarrow && head_of(v + 1) > head_of(v); }
    static constexpr bool is_masked(int v) { return is_narrow(v) && !kOverlaps; }
    FE_INLINE int64_t offset(int v) const {
      return head_of(v) * head_step + column_of(v) - (kOverlaps && is_narrow(v) ? overlap : 0);
    }

    // Runs a loop over such strips. It is compiled again for half vectors, so that it need not ask each row.
    template <class Loop>
    FE_INLINE bool run_at_its_width(const Loop& loop) {
      if (!kMayFitHalf || 2 * narrow.count > kLanes) return loop();
      moves_half_vectors = true;
      return loop();
    }

    FE_INLINE V load(const Item* row, int v) const {
      if constexpr (kMayFitHalf) {
        if (moves_half_vectors) return narrow.words.template read_half_vector<V>(row);
      }
      return is_masked(v) ? narrow.load(row + offset(v)) : Elements<Stored>::load(row + offset(v));
    }
    FE_INLINE void store(Item* row, int v, V value) const {
      static_assert(Stored == Type);
      if constexpr (kMayFitHalf) {
        if (moves_half_vectors) return narrow.words.write_half_vector(row, value);
      }
      if (!is_masked(v)) return Elements<Stored>::store(row + offset(v), value);
      if constexpr (kHasWideVectors)
        narrow.store(row + offset(v), value);
      else
        write_in_pieces(row + offset(v), value, narrow.count * sizeof(Item));
    }
    // The lanes that the vector before has too become zeros.
    FE_INLINE V without_overlap(V value, int v) const {
      if (!kOverlaps || !is_narrow(v)) return value;
      return lane_positions<Vector<Position>, kParts>() < Position(overlap) ? V{} : value;
    }
    template <bool ToWrite = false>
    FE_INLINE void prefetch(const Item* row) const {
      FE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (column_of(v) * sizeof(Item) % kLineBytes == 0) __builtin_prefetch(row + offset(v), ToWrite);
      }
      if (!straddles) [[likely]]
        return;
      FE_UNROLL
      for (int v = kVectorsOfHead - 1; v < Vectors; v += kVectorsOfHead)
        __builtin_prefetch(row + offset(v) + (is_masked(v) ? narrow.count : kLanes) - 1, ToWrite);
    }

    int64_t head_step;
    FirstElements<Stored> narrow;
    int64_t overlap;
    bool straddles;
    bool moves_half_vectors = false;
  };

  // Calls visit<vectors, whether the last may be narrow>(first column) for strips that fit the registers.
  // Each strip walks the entries anew, so they are as few as can be.
  template <class Visit>
  static FE_INLINE void for_each_strip(int64_t width, const Visit& visit) {
    int64_t column = 0;
    for (; column + kMostVectors * kLanes <= width; column += kMostVectors * kLanes)
      visit.template operator()<kMostVectors, false>(column);
    const auto if_the_rest_has = [&]<int Vectors>() {
      if (ceil_div(width - column, kLanes) != Vectors) return;
      if constexpr (std::has_single_bit(unsigned(Vectors))) {
        if (width % kLanes == 0) return visit.template operator()<Vectors, false>(column);
      }
      visit.template operator()<Vectors, true>(column);
    };
    [&]<int... Less>(std::integer_sequence<int, Less...>) {
      (if_the_rest_has.template operator()<Less + 1>(), ...);
    }(std::make_integer_sequence<int, kMostVectors>());
  }
};
