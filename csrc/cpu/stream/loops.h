// The outer loops of the streaming kernels; cpu/stream/plan.h has the scheme.
#include "cpu/stream/pieces.h"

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
  FE_INLINE bool moves_back() const {
    for (int i = 0; i < depth_; ++i) {
      if ((index_[i] + 1) * loops_[i].extent > loops_[i].size) return true;
    }
    return false;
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

 public:
  static void run(const StreamPlan& plan, const Job& job) {
    Stream stream(plan, job);
    Cursor block(plan.blocks, job.blocks.begin);
    Offsets next_origin = block.offsets<true>();
    for (int64_t index = job.blocks.begin; index < job.blocks.end; ++index) {
      [[maybe_unused]] const RepeatedStores repeated(block.moves_back());
      block.advance();
      const Offsets origin = std::exchange(next_origin, block.offsets<true>());
      stream.run_block(origin, next_origin);
    }
  }

 private:
  static constexpr int64_t kEntryWords = sizeof(StreamPlan::Entry) / sizeof(int64_t);

  FE_INLINE Stream(const StreamPlan& plan, const Job& job)
      : plan_(plan),
        job_(job),
        store_(job),
        loop_(choose_loop(plan, job.types.unary)),
        loop_at_edge_(is_windowed(kLeft) || is_windowed(kRight)
                          ? Loops::lanes_for(gathered(kLeft), gathered(kRight))
                          : loop_),
        direct_(is_lanes() && plan.piece_count == 1 && plan.access[kResult] == Access::Contiguous
                    ? store_.template direct<Type>()
                    : nullptr),
        first_along_(Cursor(plan.pieces, job.pieces.begin).offsets<false>()),
        cascade_(plan.entries.size() * (is_lanes() ? kWidth<Real> : E::kParts)),
        piece_{plan,
               job.types.conjugated,
               plan.terms.size() == 1 && plan.piece_count == 1 ? -Real(0) : Real(0),
               nullptr,
               nullptr,
               int64_t(plan.terms.size()),
               plan.run,
               cascade_.inlet(),
               false,
               nullptr,
               {}} {
    // The cascade adds whole vectors, and stale bits past the last sum could be slow subnormals.
    if (!is_lanes()) write(cascade_.inlet() + plan.entries.size() * E::kParts, typename E::V{});
  }

  static FE_INLINE typename Loops::Function choose_loop(const StreamPlan& plan, bool unary) {
    if (plan.reach != Reach::Vector) return Loops::adjacent_for(plan);
    if (plan.form == Form::Lanes) return Loops::lanes_for(plan.access[kLeft], plan.access[kRight]);
    return unary ? Loops::template elements_for<true>(plan) : Loops::template elements_for<false>(plan);
  }

  FE_INLINE bool is_lanes() const { return plan_.form == Form::Lanes; }
  FE_INLINE bool is_windowed(Side side) const { return plan_.access[side] == Access::Window; }
  FE_INLINE Access gathered(Side side) const {
    return is_windowed(side) ? Access::Scattered : plan_.access[side];
  }

  FE_INLINE void run_block(const Offsets& origin, const Offsets& next_origin) {
    if (direct_) piece_.direct = direct_ + origin[kResult];
    Cursor part(plan_.pieces, job_.pieces.begin);
    Offsets along = first_along_;
    for (int64_t index = job_.pieces.begin; index < job_.pieces.end; ++index) {
      const int64_t at[] = {origin[kLeft] + along[kLeft], origin[kRight] + along[kRight]};
      if (!plan_.pieces.empty()) {
        const bool cuts_run = plan_.form == Form::Dot && plan_.run == 0;
        (cuts_run ? piece_.run : piece_.terms) = part.inner_length() * plan_.terms_per_index;
        part.advance();
        along = part.offsets<false>();
      }
      const bool is_last = index + 1 == job_.pieces.end;
      for (Side side : {kLeft, kRight}) {
        const int64_t next = is_last ? next_origin[side] + first_along_[side] : origin[side] + along[side];
        if (plan_.prefetched[side]) piece_.ahead[side] = next - at[side];
      }
      run_piece(at[kLeft], at[kRight]);
    }
    if (!direct_) store_block(cascade_.finish(), origin[kResult]);
  }

  FE_INLINE void run_piece(int64_t left_at, int64_t right_at) {
    piece_.left = static_cast<const Item*>(job_.left) + left_at;
    piece_.right = static_cast<const Item*>(job_.right) + right_at;
    piece_.adds = cascade_.inlet_is_used();
    const bool at_edge = (is_windowed(kLeft) && left_at > plan_.last_window[kLeft]) ||
                         (is_windowed(kRight) && right_at > plan_.last_window[kRight]);
    (at_edge ? loop_at_edge_ : loop_)(piece_);
    if (!direct_) cascade_.note_deposit();
  }

  void store_block(const Real* sums, int64_t origin) const {
    const int64_t count = plan_.entries.size();
    const Targets entries = {origin, &plan_.entries[0].offset[kResult], kEntryWords};
    if (!is_lanes()) return store_.elements(sums, count, entries);
    if (plan_.access[kResult] == Access::Contiguous)
      return store_.vectors(sums, kWidth<Real>, count, entries);
    for (int64_t i = 0; i < count; ++i)
      store_.elements(sums + i * kWidth<Real>, E::kLanes,
                      {entries[i], &plan_.lane_offsets[kResult][plan_.entries[i].pattern]});
  }

  const StreamPlan& plan_;
  const Job& job_;
  const Store<Type> store_;
  const typename Loops::Function loop_, loop_at_edge_;
  Item* const direct_;
  const Offsets first_along_;
  Cascade<typename E::Ring, Real> cascade_;
  typename Loops::Piece piece_;
};

void run_stream(const StreamPlan& plan, const Job& job) {
  with_element<Stream>(job.types.element[kLeft], plan, job);
}
