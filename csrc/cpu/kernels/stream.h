// The outer loops of the streaming kernels; cpu/stream_plan.h has the scheme.
#pragma once

// Walks nested loops from a flat index.
class Cursor {
 public:
  FE_INLINE Cursor(const std::vector<Loop>& loops, int64_t flat)
      : loops_(loops.data()), depth_(loops.size()) {
    for (int i = 0; i < depth_; ++i) {
      index_[i] = flat == 0 ? 0 : flat % loops_[i].count;
      if (flat != 0) flat /= loops_[i].count;
    }
  }
  FE_INLINE void advance() {
    for (int i = 0; i < depth_ && ++index_[i] == loops_[i].count; ++i) index_[i] = 0;
  }
  template <bool MovesBack>
  FE_INLINE Offsets offsets() const {
    Offsets offsets = {};
    for (int i = 0; i < depth_; ++i) {
      const Loop& loop = loops_[i];
      const int64_t start =
          MovesBack ? std::min(index_[i] * loop.extent, loop.size - loop.extent) : index_[i] * loop.extent;
      for (Side side : kSides) offsets[side] += start * loop.stride[side];
    }
    return offsets;
  }
  FE_INLINE int64_t inner_length() const {
    return std::min(loops_->extent, loops_->size - index_[0] * loops_->extent);
  }

 private:
  const Loop* loops_;
  int depth_;
  int64_t index_[Dims::kCapacity];
};

// Adds many partial sums in a tree of width 16, so that rounding grows with the logarithm of their number.
template <class Ring, class Real>
class Cascade {
 public:
  explicit Cascade(int64_t count) : count_(count) {}
  Real* inlet() { return levels_[0]; }
  bool inlet_is_used() const { return filled_[0] > 0; }

  FE_INLINE void note_deposit() {
    for (int level = 0; ++filled_[level] == kFan && level + 1 < kLevels; ++level) pour(level, level + 1);
  }
  FE_INLINE Real* finish() {
    int top = -1;
    for (int level = 0; level < kLevels; ++level) {
      if (filled_[level] == 0) continue;
      if (top >= 0) pour(top, level);
      top = level;
    }
    filled_[top] = 0;
    return levels_[top];
  }

 private:
  static constexpr int kLevels = 4, kFan = 16;

  void pour(int from, int to) {
    for (int64_t i = 0; i < count_; i += kWidth<Real>) {
      const auto part = read<Vector<Real>>(levels_[from] + i);
      write(levels_[to] + i, filled_[to] > 0 ? Ring::add(read<Vector<Real>>(levels_[to] + i), part) : part);
    }
    filled_[from] = 0;
  }

  alignas(kLineBytes) Real levels_[kLevels][kMaxEntries * kWidth<Real>];
  int64_t count_;
  int64_t filled_[kLevels] = {};
};

template <Element Type>
class Stream {
  using Loops = StreamLoops<Type>;
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;
  static constexpr Element kWide = accumulator_of(Type);

 public:
  static void run(const Job& job) {
    const StreamPlan& plan = *job.stream;
    const bool lanes = plan.form == Form::Lanes;
    const Access left_access = plan.access[kLeft], right_access = plan.access[kRight];
    const auto loop = plan.reach != Reach::Vector ? Loops::adjacent_for(plan)
                      : lanes                     ? Loops::lanes_for(left_access, right_access)
                      : job.types.unary           ? Loops::template elements_for<true>(plan)
                                                  : Loops::template elements_for<false>(plan);
    const bool windowed = left_access == Access::Window || right_access == Access::Window;
    const auto loop_at_edge =
        windowed ? Loops::lanes_for(gathered(left_access), gathered(right_access)) : loop;
    const bool direct = lanes && plan.piece_count == 1 && plan.access[kResult] == Access::Contiguous &&
                        job.types.element[kResult] == Type && job.types.repeats.once();
    const Item* left = static_cast<const Item*>(job.left);
    const Item* right = job.types.unary ? left : static_cast<const Item*>(job.right);

    const Sink<kWide> sink(job);
    const int64_t reals = plan.entries.size() * (lanes ? kWidth<Real> : E::kParts);
    Cascade<typename E::Ring, Real> cascade(reals);
    // The cascade adds whole vectors, and stale bits past the last sum could be slow subnormals.
    if (!lanes) write(cascade.inlet() + reals, typename E::V{});
    const Real zero = plan.terms.size() == 1 && plan.piece_count == 1 ? -Real(0) : Real(0);
    typename Loops::Piece piece = {
        plan,     job.types.conjugated, zero,  left,    right, int64_t(plan.terms.size()),
        plan.run, cascade.inlet(),      false, nullptr, {}};

    Cursor block(plan.blocks, job.tasks.begin);
    const Offsets first_along = Cursor(plan.pieces, job.sums.begin).offsets<false>();
    Offsets next_origin = block.offsets<true>();
    for (int64_t task = job.tasks.begin; task < job.tasks.end; ++task) {
      block.advance();
      const Offsets origin = std::exchange(next_origin, block.offsets<true>());
      if (direct) piece.direct = static_cast<Item*>(job.result) + origin[kResult];
      Cursor part(plan.pieces, job.sums.begin);
      Offsets along = first_along;
      for (int64_t index = job.sums.begin; index < job.sums.end; ++index) {
        const int64_t left_at = origin[kLeft] + along[kLeft], right_at = origin[kRight] + along[kRight];
        piece.left = left + left_at, piece.right = right + right_at, piece.adds = cascade.inlet_is_used();
        if (!plan.pieces.empty()) {
          const bool cuts_run = plan.form == Form::Dot && plan.run == 0;
          (cuts_run ? piece.run : piece.terms) = part.inner_length() * plan.terms_per_index;
          part.advance();
          along = part.offsets<false>();
        }
        for (Side side : {kLeft, kRight}) {
          const int64_t next =
              index + 1 < job.sums.end ? origin[side] + along[side] : next_origin[side] + first_along[side];
          if (plan.prefetched[side]) piece.ahead[side] = next - (side == kLeft ? left_at : right_at);
        }
        const bool at_edge = (left_access == Access::Window && left_at > plan.last_window[kLeft]) ||
                             (right_access == Access::Window && right_at > plan.last_window[kRight]);
        (at_edge ? loop_at_edge : loop)(piece);
        if (!direct) cascade.note_deposit();
      }
      if (!direct) store_block(job, sink, cascade.finish(), origin[kResult]);
    }
  }

 private:
  static Access gathered(Access access) { return access == Access::Window ? Access::Scattered : access; }

  template <Element To>
  static void store_vectors(const Job& job, const Real* sums, int64_t origin) {
    auto* result = static_cast<typename Elements<To>::Item*>(job.result) + origin;
    for (const auto& entry : job.stream->entries) {
      Elements<To>::store(result + entry.offset[kResult], read<typename E::V>(sums));
      sums += kWidth<Real>;
    }
  }

  static void store_block(const Job& job, const Sink<kWide>& sink, Real* sums, int64_t origin) {
    const StreamPlan& plan = *job.stream;
    const int64_t entries = plan.entries.size();
    if (plan.form != Form::Lanes) {
      sink.rescale(sums, entries);
      return sink.scatter(sums, entries, origin, &plan.entries[0].offset[kResult],
                          sizeof(StreamPlan::Entry) / sizeof(int64_t));
    }
    sink.rescale(sums, entries * E::kLanes);
    const bool contiguous = plan.access[kResult] == Access::Contiguous;
    if (contiguous && job.types.element[kResult] == Type) return store_vectors<Type>(job, sums, origin);
    if (contiguous && job.types.element[kResult] == kWide) return store_vectors<kWide>(job, sums, origin);
    static constexpr int64_t kInOrder[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (const auto& entry : plan.entries) {
      sink.scatter(sums, E::kLanes, origin + entry.offset[kResult],
                   contiguous ? kInOrder : &plan.lane_offsets[kResult][entry.pattern]);
      sums += kWidth<Real>;
    }
  }
};
