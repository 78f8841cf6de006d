// The outer loops of the streaming kernels; cpu/kernels/stream/plan.h has the scheme.
#include "cpu/kernels/stream/pieces.h"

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
  FE_INLINE int64_t overlap(int i) const {
    return std::max<int64_t>(0, (index_[i] + 1) * loops_[i].extent - loops_[i].size);
  }
  FE_INLINE bool moves_back() const {
    for (int i = 0; i < depth_; ++i) {
      if (overlap(i) > 0) return true;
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

  alignas(kLineBytes) Real levels_[kLevels][kMaxCells * kWidth<Real>];
  int64_t count_;
  int64_t filled_[kLevels] = {};
};

template <Element Type, class Ring>
class Stream {
  using Loops = StreamLoops<Type, Ring>;
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;

 public:
  static void run(const StreamPlan& plan, const Job& job) {
    Stream stream(plan, job);
    Cursor block(plan.blocks, job.blocks.begin);
    Offsets next_origin = block.offsets<true>();
    for (int64_t index = job.blocks.begin; index < job.blocks.end; ++index) {
      if (index % kBlocksBetweenLooks == 0 && job.should_stop()) return;
      [[maybe_unused]] const RepeatedStores repeated(block.moves_back() && !job.scaling);
      if (job.scaling) stream.note_overlaps(block);
      block.advance();
      const Offsets origin = std::exchange(next_origin, block.offsets<true>());
      stream.run_block(origin, next_origin);
    }
  }

 private:
  static constexpr uint64_t kBlocksBetweenLooks = 16, kPiecesBetweenLooks = 512;  // for Ctrl-C
  static constexpr int64_t kCellWords = sizeof(StreamPlan::Cell) / sizeof(int64_t);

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
        cascade_(plan.cells.size() * (is_lanes() ? kWidth<Real> : E::kParts)),
        piece_{plan,
               plan.cells,
               job.types.conjugated,
               plan.terms.size() == 1 && plan.piece_count == 1 && Ring::kIsPlain && !job.types.adds_to_zero
                   ? -Real(0)
                   : Ring::template kZero<Real>,
               nullptr,
               nullptr,
               int64_t(plan.terms.size()),
               plan.run,
               cascade_.inlet(),
               false,
               nullptr,
               {}} {
    // The cascade adds whole vectors, and stale bits past the last sum could be slow subnormals.
    if (!is_lanes()) write(cascade_.inlet() + plan.cells.size() * E::kParts, typename E::V{});
    for (Side side : {kLeft, kRight}) operands_[side] = readable(side);
  }

  // Most blocks would reach the end of a small operand, and would have to gather where they could load a
  // window.
  FE_INLINE const Item* readable(Side side) {
    const void* operand = side == kLeft ? job_.left : job_.right;
    const int64_t bytes = plan_.padded_bytes[side];
    return static_cast<const Item*>(bytes == 0 ? operand : std::memcpy(padded_[side], operand, bytes));
  }

  static FE_INLINE typename Loops::Function choose_loop(const StreamPlan& plan, bool unary) {
    if (plan.addressing == Addressing::WholeRow || plan.addressing == Addressing::Adjacent)
      return Loops::adjacent_for(plan);
    if (plan.form == Form::Lanes) return Loops::lanes_for(plan.access[kLeft], plan.access[kRight]);
    return unary ? Loops::template elements_for<true>(plan) : Loops::template elements_for<false>(plan);
  }

  FE_INLINE bool is_lanes() const { return plan_.form == Form::Lanes; }
  FE_INLINE bool is_windowed(Side side) const { return is_window(plan_.access[side]); }
  FE_INLINE Access gathered(Side side) const {
    return is_windowed(side) ? Access::Scattered : plan_.access[side];
  }

  FE_INLINE void run_block(const Offsets& origin, const Offsets& next_origin) {
    if (direct_) piece_.direct = direct_ + origin[kResult];
    Cursor part(plan_.pieces, job_.pieces.begin);
    Offsets along = first_along_;
    for (int64_t index = job_.pieces.begin; index < job_.pieces.end; ++index) {
      if ((index + 1) % kPiecesBetweenLooks == 0 && job_.should_stop()) return;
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
    if (direct_) return;
    const Real* sums = cascade_.finish();
    if (job_.scaling && (has_moved_ || plan_.cells_overlap)) return store_new_lanes(sums, origin[kResult]);
    store_block(sums, origin[kResult]);
  }

  FE_INLINE void run_piece(int64_t left_at, int64_t right_at) {
    piece_.left = operands_[kLeft] + left_at;
    piece_.right = operands_[kRight] + right_at;
    piece_.adds = cascade_.inlet_is_used();
    if (is_at_edge(left_at + plan_.furthest_cell[kLeft], right_at + plan_.furthest_cell[kRight]))
      run_at_edge(left_at, right_at);
    else
      loop_(piece_);
    if (!direct_) cascade_.note_deposit();
  }

  FE_INLINE bool is_at_edge(int64_t left_at, int64_t right_at) const {
    return (is_windowed(kLeft) && left_at > plan_.last_window[kLeft]) ||
           (is_windowed(kRight) && right_at > plan_.last_window[kRight]);
  }

  // The cells gather whose windows would leave an operand.
  void run_at_edge(int64_t left_at, int64_t right_at) const {
    if (plan_.addressing == Addressing::InLaps) return loop_at_edge_(piece_);
    const auto gathers = [&](size_t first) {
      return ranges::any_of(piece_.cells.subspan(first, kCellsAtOnce), [&](const StreamPlan::Cell& cell) {
        return is_at_edge(left_at + cell.offset[kLeft], right_at + cell.offset[kRight]);
      });
    };
    typename Loops::Piece part = piece_;
    for (size_t first = 0, end = 0; first < piece_.cells.size(); first = end) {
      const bool these_gather = gathers(first);
      do end += kCellsAtOnce;
      while (end < piece_.cells.size() && gathers(end) == these_gather);
      part.cells = piece_.cells.subspan(first, end - first);
      part.sums = piece_.sums + first * kWidth<Real>;
      (these_gather ? loop_at_edge_ : loop_)(part);
    }
  }

  void store_block(const Real* sums, int64_t origin) const {
    const int64_t count = job_.scaling ? plan_.lanes.size() : plan_.cells.size();
    const Targets cells = {origin, &plan_.cells[0].offset[kResult], kCellWords};
    if (!is_lanes()) return store_.elements(sums, count, cells);
    if (plan_.access[kResult] == Access::Contiguous) return store_.vectors(sums, kWidth<Real>, count, cells);
    for (int64_t i = 0; i < count; ++i)
      store_.elements(sums + i * kWidth<Real>, E::kLanes,
                      {cells[i], &plan_.lane_offsets[kResult][plan_.cells[i].table]});
  }

  void note_overlaps(const Cursor& block) {
    has_moved_ = block.moves_back();
    for (size_t i = 0; i < plan_.blocks.size(); ++i) overlaps_[i] = block.overlap(i);
  }

  // The first lane of a cell that neither an earlier cell nor a neighbouring block stores.
  FE_INLINE int64_t first_new_lane(int64_t cell) const {
    auto [position, first_new] = plan_.lanes[cell];
    for (size_t i = 0; has_moved_ && i < plan_.blocks.size(); ++i) {
      const Loop& loop = plan_.blocks[i];
      if (overlaps_[i] == 0) continue;
      if (loop.cell_stride == 0)
        first_new = std::max(first_new, overlaps_[i] * plan_.period);
      else if (cell / loop.cell_stride % loop.extent < overlaps_[i])
        return E::kLanes;
    }
    return first_new - position;
  }

  void store_new_lanes(const Real* sums, int64_t origin) const {
    const int64_t lanes = is_lanes() ? E::kLanes : 1;
    const bool contiguous = !is_lanes() || plan_.access[kResult] == Access::Contiguous;
    for (size_t i = 0; i < plan_.lanes.size(); ++i, sums += lanes * E::kParts) {
      const auto& [offset, table] = plan_.cells[i];
      const int64_t first = first_new_lane(i), at = origin + offset[kResult];
      if (first == 0 && is_lanes() && contiguous) {
        store_.vectors(sums, 0, 1, {at, kInOrder});
      } else if (first < lanes) {
        const int64_t* offsets = contiguous ? kInOrder : &plan_.lane_offsets[kResult][table];
        store_.elements(sums + first * E::kParts, lanes - first, {at, offsets + first});
      }
    }
  }

  const StreamPlan& plan_;
  const Job& job_;
  const Store<Type> store_;
  const typename Loops::Function loop_, loop_at_edge_;
  Item* const direct_;
  const Offsets first_along_;
  Cascade<Ring, Real> cascade_;
  typename Loops::Piece piece_;
  const Item* operands_[2];
  alignas(kLineBytes) char padded_[2][kMostPaddedBytes + kWidestWindow * kLineBytes];
  bool has_moved_ = false;
  int64_t overlaps_[Dims::kCapacity];  // by how much the block has moved back along each loop
};

void run_stream(const StreamPlan& plan, const Job& job) { WithRing<Stream>::run(plan, job); }
