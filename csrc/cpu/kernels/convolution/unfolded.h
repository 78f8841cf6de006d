// With many filters, it pays to write out a row for each tap of a patch. The rows have no gaps, which would
// be half of a small map, and two of them in bfloat16 can become one row of pairs.

template <class Real>
class Unfolded {
  using V = Vector<Real>;
  static constexpr int64_t kLanes = kWidth<Real>;
  static constexpr int64_t kFiltersAtOnce =
      64;  // whose weights stay in L2 while the tiles pass along the rows
  static constexpr bool kMayPair = kHasWideVectors && std::is_same_v<Real, float>;

 public:
  explicit Unfolded(Patches<Real>& patches) : patches_(patches), plan_(patches.plan) {}

  void run(const ConvolutionItem& item) {
    const Convolution& node = plan_.node;
    patches_.aim(item.blocks.begin);
    const Extents& counts = patches_.counts;
    const int64_t vectors = ceil_div(counts[0] * counts[1] * counts[2] * counts[3], kLanes);
    for (int64_t first = 0; first < node.input_channels; first += plan_.channels_at_once) {
      const Range channels = {first, std::min(first + plan_.channels_at_once, node.input_channels)};
      patches_.read_input(through_groups(item.groups, node.input_channels, channels));
      const int64_t rows = channels.size() * node.taps() / terms_in_row_;
      plan_.is_in_pairs() ? unfold<kMayPair>(rows, vectors) : unfold<false>(rows, vectors);
      for (int64_t filter = item.filters.begin; filter < item.filters.end; filter += kFiltersAtOnce) {
        const Range filters = {filter, std::min(filter + kFiltersAtOnce, item.filters.end)};
        const Block<Real> sums = sums_.from(filter - item.filters.begin);
        multiply_rows({.left = weights_of(item.groups.begin, filters, channels),
                       .right = unfolded_,
                       .result = sums,
                       .rows = filters.size(),
                       .terms = rows,
                       .vectors = vectors,
                       .adds = first > 0,
                       .right_rows = row_offsets_});
        if (channels.end < node.input_channels) continue;
        fold(sums, filters.size());
        patches_.write_output(through_groups(item.groups, node.output_channels, filters), outputs_);
      }
    }
  }

 private:
  // Calls visit(place in a row, place in a plane) for each vector. The last one of a run reaches into the
  // next run, which then overwrites that.
  template <class Visit>
  static FE_INLINE void for_each_vector(std::span<const PlaneMap::Run> runs, const Visit& visit) {
    for (int64_t start = 0; const PlaneMap::Run run : runs) {
      for (int64_t i = 0; i < run.count; i += kLanes) visit(start + i, run.in_plane + i);
      start += run.count;
    }
  }

  template <bool InPairs>
  void unfold(int64_t rows, int64_t vectors) const {
    const Real* const patch = patches_.patch.first;
    const int64_t* offsets = patches_.term_offsets;
    for (int64_t row = 0; row < rows; ++row, offsets += 1 + InPairs) {
      const Real *const first = patch + offsets[0], *const second = patch + offsets[InPairs];
      Real* const to = unfolded_.row(row);
      row_offsets_[row] = row * unfolded_.pitch;
      write(to + (vectors - 1) * kLanes, V{});
      for_each_vector(patches_.output_runs(), [=](int64_t column, int64_t place) FE_INLINE_LAMBDA {
        const V term = read<V>(first + place);
        write(to + column, InPairs ? as_pair(term, read<V>(second + place)) : term);
      });
    }
  }

  void fold(Block<Real> sums, int64_t filters) const {
    for (int64_t filter = 0; filter < filters; ++filter) {
      const Real* const from = sums.row(filter);
      Real* const plane = outputs_.row(filter);
      for_each_vector(patches_.output_runs(), [=](int64_t column, int64_t place) FE_INLINE_LAMBDA {
        write(plane + place, read<V>(from + column));
      });
    }
  }

  Block<Real> weights_of(int64_t group, Range filters, Range channels) const {
    if (!plan_.is_in_pairs()) return patches_.weights(group, filters, channels, copy_);
    uint16_t* const first = patches_.template at<uint16_t>(Convolution::kWeights) +
                            patches_.offset_of_weights(group, filters, channels);
    return {reinterpret_cast<Real*>(first), plan_.node.filter_stride / 2};
  }

  void multiply_rows(const BlockProduct<Real>& product) const {
    if constexpr (kMayPair) {
      if (plan_.is_in_pairs()) return BlockMultiplier<Real, false, Extra::ListedPairs>::run(product);
    }
    BlockMultiplier<Real, false, Extra::ListedRight>::run(product);
  }

  Patches<Real>& patches_;
  const ConvolutionPlan& plan_;
  const int64_t terms_in_row_ = 1 + plan_.is_in_pairs(), most_rows_ = plan_.terms_at_once() / terms_in_row_;
  const Block<Real> unfolded_ = patches_.take_block(most_rows_, plan_.outputs() + kLanes);
  int64_t* const row_offsets_ = patches_.template take<int64_t>(most_rows_);
  const Block<Real> sums_ = patches_.take_block(plan_.filters_in_item, plan_.outputs() + kLanes);
  const Block<Real> outputs_ = patches_.take_block(kFiltersAtOnce, plan_.columns + kLanes);
  const Block<Real> copy_ = patches_.take_block(
      plan_.has_weights_in_place || plan_.is_in_pairs() ? 0 : kFiltersAtOnce, plan_.terms_at_once());
};
