// Winograd's F(2x2, 3x3). A *tile* is 2 by 2 outputs, which come from 4 by 4 inputs. Tiles of inputs and 3 by
// 3 weights are both turned into 16 *points* by additions alone. Each point is then a matrix product over the
// channels, and more additions turn the 16 results into the tile. Vectors run along the tiles.
//
// An output depends on its own window alone, but its rounding pairs every tap of a kernel with every input
// there. A tap of 0 would so let in what it hides. Hence a kernel whose taps are *lopsided*, with one far
// below another, is left out of the transform and computed directly. If there are many, the whole run gives
// up.

// One axis of each of the three transforms.
template <class V>
FE_INLINE std::array<V, 4> points_of_inputs(V a, V b, V c, V d) {
  return {a - c, b + c, c - b, b - d};
}
template <class V>
FE_INLINE std::array<V, 4> points_of_weights(V a, V b, V c) {
  const V outer = (a + c) * LaneOf<V>(0.5);
  return {a, outer + b * LaneOf<V>(0.5), outer - b * LaneOf<V>(0.5), c};
}
template <class V>
FE_INLINE std::array<V, 2> outputs_of_points(V a, V b, V c, V d) {
  return {a + b + c, b - c - d};
}

template <int Odd>
struct EveryOther {
  static constexpr int from(int lane, int) { return 2 * lane + Odd; }
};
template <int Half>
struct Interleaved {
  static constexpr int from(int lane, int count) { return lane % 2 * count + Half * count / 2 + lane / 2; }
};

template <class Real>
class Winograd {
  using V = Vector<Real>;
  static constexpr int64_t kLanes = kWidth<Real>, kTaps = 9;

 public:
  explicit Winograd(Patches<Real>& patches) : patches_(patches), plan_(patches.plan) {}

  void run(const ConvolutionItem& item) {
    const Convolution& node = plan_.node;
    patches_.aim(item.blocks.begin);
    for (int64_t first = 0; first < node.input_channels; first += plan_.channels_at_once) {
      const Range channels = {first, std::min(first + plan_.channels_at_once, node.input_channels)};
      patches_.read_input(through_groups(item.groups, node.input_channels, channels));
      const int64_t vectors = ceil_div(transform_inputs(channels.size()), kLanes);
      for (int64_t filter = item.filters.begin; filter < item.filters.end; filter += kWinogradFilters) {
        const Range filters = {filter, std::min(filter + kWinogradFilters, item.filters.end)};
        transform_weights(item.groups.begin, filters, channels);
        if (lopsided_count_ > kFewLopsided + filters.size() * channels.size() / kKernelsForLopsided)
          *patches_.job.is_in_doubt = true;
        if (*patches_.job.is_in_doubt) return;
        const Block<Real> results = results_.from((filter - item.filters.begin) * kWinogradPoints);
        for (int64_t point = 0; point < kWinogradPoints; ++point) {
          BlockMultiplier<Real, false, Extra::Fetching>::run(
              {weights_.from(point * kWeightRows), inputs_.from(point * input_rows_),
               results.from(point * kWinogradFilters), filters.size(), channels.size(), vectors, first > 0,
               nullptr, nullptr, later_weights(item, filters, channels, point),
               plan_.has_adjacent_weights *
                   ceil_div(kTaps * bytes_of(node.type), ceil_div(kWinogradFilters, kGeometry.tile_rows))});
        }
        for (const Lopsided& kernel : std::span(lopsided_, lopsided_count_)) add_directly(kernel, results);
        if (channels.end < node.input_channels) continue;
        transform_results(results, filters.size());
        patches_.write_output(through_groups(item.groups, node.output_channels, filters), outputs_);
      }
    }
  }

 private:
  // An odd number spreads the points over the cache's sets.
  static constexpr int64_t kWeightRows = kWinogradFilters + 1;
  // Of normally distributed kernels, 1 in 300 is lopsided by this measure.
  static constexpr Real kLeastShareOfTap = 0x1p-12;
  static constexpr int64_t kFewLopsided = 4, kKernelsForLopsided = 10;

  struct Lopsided {
    int32_t filter, channel;  // among those that are transformed at once
    Real taps[kTaps];
  };

  // Calls visit(number of the first tile, its place in a plane) for each vector along each row of tiles, and
  // returns how many tiles there are. A row's last vector reaches into the next row, which then overwrites
  // that.
  template <class Visit>
  FE_INLINE int64_t for_each_vector(const Visit& visit) const {
    const Extents counts = patches_.counts, pitch = plan_.pitch;
    const int64_t across = ceil_div(counts[0], 2);
    int64_t tile = 0;
    for (int64_t n = 0; n < counts[3]; ++n) {
      for (int64_t z = 0; z < counts[2]; ++z) {
        for (int64_t y = 0; y < counts[1]; y += 2, tile += across) {
          for (int64_t x = 0; x < across; x += kLanes)
            visit(tile + x, n * pitch[3] + z * pitch[2] + y * pitch[1] + 2 * x);
        }
      }
    }
    return tile;
  }

  int64_t transform_inputs(int64_t channels) const {
    const int64_t pitch = plan_.pitch[1], apart = input_rows_ * inputs_.pitch;
    int64_t tiles = 0;
    for (int64_t channel = 0; channel < channels; ++channel) {
      const Real* const plane = patches_.patch.row(channel);
      Real* const to = inputs_.row(channel);
      tiles = for_each_vector([=](int64_t tile, int64_t place) FE_INLINE_LAMBDA {
        std::array<V, 4> rows[4];
        FE_UNROLL
        for (int row = 0; row < 4; ++row) {
          const Real* const from = plane + place + row * pitch;
          const V a = read<V>(from), b = read<V>(from + kLanes), c = read<V>(from + 2),
                  d = read<V>(from + 2 + kLanes);
          rows[row] = points_of_inputs(shuffle<EveryOther<0>>(a, b), shuffle<EveryOther<1>>(a, b),
                                       shuffle<EveryOther<0>>(c, d), shuffle<EveryOther<1>>(c, d));
        }
        FE_UNROLL
        for (int x = 0; x < 4; ++x) {
          const auto points = points_of_inputs(rows[0][x], rows[1][x], rows[2][x], rows[3][x]);
          FE_UNROLL
          for (int y = 0; y < 4; ++y) write(to + (4 * y + x) * apart + tile, points[y]);
        }
      });
    }
    return tiles;
  }

  // For a vector of channels that lie this far apart, and whose taps are adjacent.
  static FE_INLINE void read_taps(const Real* from, int64_t apart, V* taps) {
    if constexpr (kLanes == 16) {
      V square[kLanes];
      const FirstWords nine(kTaps);
      FE_UNROLL
      for (int channel = 0; channel < kLanes; ++channel)
        square[channel] = nine.template read<V>(from + channel * apart);
      transpose<1>(square);
      FE_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) taps[tap] = square[tap];
    } else {
      FE_UNROLL
      for (int first = 0; first < kTaps - 1; first += kLanes) {
        FE_UNROLL
        for (int channel = 0; channel < kLanes; ++channel)
          taps[first + channel] = read<V>(from + channel * apart + first);
        transpose<1>(taps + first);
      }
      V last = {};
      FE_UNROLL
      for (int channel = 0; channel < kLanes; ++channel) last[channel] = from[channel * apart + kTaps - 1];
      taps[kTaps - 1] = last;
    }
  }

  void transform_weights(int64_t group, Range filters, Range channels) {
    const Convolution& node = plan_.node;
    const int64_t first = patches_.offset_of_weights(group, filters, channels);
    const int64_t filter_stride = node.filter_stride, *const offsets = plan_.tap_in_weights.data();
    if (node.channel_stride == 1) {
      return with_float<Real>(node.type, [&]<Element Type>() {
        const auto* const from =
            patches_.template at<typename Format<Type>::Stored>(Convolution::kWeights) + first;
        transform_each(
            filters.size(), channels.size(), [=](int64_t filter, int64_t channel, V* taps) FE_INLINE_LAMBDA {
              FE_UNROLL
              for (int tap = 0; tap < kTaps; ++tap)
                taps[tap] = Format<Type>::load(from + filter * filter_stride + channel + offsets[tap]);
            });
      });
    }
    if (plan_.has_flipped_squares()) {
      const Real* const from = patches_.template at<Real>(Convolution::kWeights) + first - (kTaps - 1);
      return transform_each(filters.size(), channels.size(),
                            [=, apart = node.channel_stride](int64_t filter, int64_t channel, V* taps)
                                FE_INLINE_LAMBDA {
                                  read_taps(from + filter * filter_stride + channel * apart, apart, taps);
                                  FE_UNROLL
                                  for (int tap = 0; tap < kTaps / 2; ++tap)
                                    std::swap(taps[tap], taps[kTaps - 1 - tap]);
                                });
    }
    const Block<Real> from = patches_.weights(group, filters, channels, copy_);
    transform_each(filters.size(), channels.size(),
                   [=](int64_t filter, int64_t channel, V* taps)
                       FE_INLINE_LAMBDA { read_taps(from.row(filter) + channel * kTaps, kTaps, taps); });
  }

  // Whether each lane's kernel is not lopsided.
  static FE_INLINE auto are_even(const V* taps) {
    V least = magnitude(taps[0]), most = least;
    FE_UNROLL
    for (int tap = 1; tap < kTaps; ++tap) {
      const V size = magnitude(taps[tap]);
      least = size < least ? size : least;
      most = size > most ? size : most;
    }
    return least >= most * kLeastShareOfTap;
  }

  __attribute__((noinline)) void note_lopsided(const V* taps, int64_t filter, int64_t first_channel,
                                               int64_t first_lane) {
    const auto is_even = are_even(taps);
    for (int64_t lane = first_lane; lane < kLanes; ++lane) {
      if (is_even[lane]) continue;
      Lopsided& kernel = lopsided_[lopsided_count_++];
      kernel.filter = filter;
      kernel.channel = first_channel + lane;
      for (int tap = 0; tap < kTaps; ++tap) kernel.taps[tap] = taps[tap][lane];
    }
  }

  // Each corner among the points goes to one output of the tile, and two of them with a minus.
  void add_directly(const Lopsided& kernel, Block<Real> results) const {
    const int64_t pitch = plan_.pitch[1], apart = kWinogradFilters * results.pitch,
                  across = ceil_div(patches_.counts[0], 2);
    const Real* const plane = patches_.patch.row(kernel.channel);
    for_each_vector([&](int64_t tile, int64_t place) FE_INLINE_LAMBDA {
      const auto is_in_row = lane_positions<V, 1>() < Real(across - tile % across);
      const auto add = [&](int point, V sums) FE_INLINE_LAMBDA {
        Real* const to = results.row(kernel.filter) + point * apart + tile;
        write(to, read<V>(to) + (is_in_row ? sums : V{}));
      };
      FE_UNROLL
      for (int y = 0; y < 2; ++y) {
        V low = {}, high = {};
        FE_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          const Real* const from = plane + place + (y + tap / 3) * pitch + tap % 3;
          low += kernel.taps[tap] * read<V>(from);
          high += kernel.taps[tap] * read<V>(from + kLanes);
        }
        const V even = shuffle<EveryOther<0>>(low, high), odd = shuffle<EveryOther<1>>(low, high);
        add(12 * y, y == 0 ? even : -even);
        add(12 * y + 3, y == 0 ? -odd : odd);
      }
    });
  }

  // There is at least a vector of channels, and the last one moves back.
  template <class Read>
  void transform_each(int64_t filters, int64_t channels, const Read read_vector) {
    lopsided_count_ = 0;
    const Block<Real> to = weights_;
    const int64_t apart = kWeightRows * weights_.pitch;
    for (int64_t filter = 0; filter < filters; ++filter) {
      for (int64_t next = 0; next < channels; next += kLanes) {
        const int64_t channel = std::min(next, channels - kLanes);
        V taps[kTaps];
        read_vector(filter, channel, taps);
        if (const auto is_even = are_even(taps); !all_lanes(is_even)) [[unlikely]] {
          V kept[kTaps];
          FE_UNROLL
          for (int tap = 0; tap < kTaps; ++tap)
            kept[tap] = std::exchange(taps[tap], is_even ? taps[tap] : V{});
          note_lopsided(kept, filter, channel, next - channel);
        }
        std::array<V, 4> rows[3];
        FE_UNROLL
        for (int row = 0; row < 3; ++row)
          rows[row] = points_of_weights(taps[3 * row], taps[3 * row + 1], taps[3 * row + 2]);
        FE_UNROLL
        for (int x = 0; x < 4; ++x) {
          const auto points = points_of_weights(rows[0][x], rows[1][x], rows[2][x]);
          FE_UNROLL
          for (int y = 0; y < 4; ++y) write(to.row(filter) + (4 * y + x) * apart + channel, points[y]);
        }
      }
    }
  }

  // With each point, one of the filters that are transformed next.
  FE_INLINE const char* later_weights(const ConvolutionItem& item, Range filters, Range channels,
                                      int64_t point) const {
    const Convolution& node = plan_.node;

    const bool wraps = filters.end == item.filters.end;
    const int64_t filter = (wraps ? item.filters.begin : filters.end) + point,
                  item_bytes = bytes_of(node.type);
    return patches_.job.tensors[Convolution::kWeights].data +
           (item.groups.begin * node.group_stride + filter * node.filter_stride +
            (wraps ? channels.end : channels.begin) * kTaps) *
               item_bytes;
  }

  void transform_results(Block<Real> results, int64_t filters) const {
    const int64_t pitch = plan_.pitch[1], apart = kWinogradFilters * results.pitch;
    for (int64_t filter = 0; filter < filters; ++filter) {
      const Real* const from = results.row(filter);
      Real* const plane = outputs_.row(filter);
      const int64_t across = ceil_div(patches_.counts[0], 2);
      for_each_vector([=](int64_t tile, int64_t place) FE_INLINE_LAMBDA {
        std::array<V, 2> columns[4];
        FE_UNROLL
        for (int x = 0; x < 4; ++x) {
          const auto point = [&](int y)
                                 FE_INLINE_LAMBDA { return read<V>(from + (4 * y + x) * apart + tile); };
          columns[x] = outputs_of_points(point(0), point(1), point(2), point(3));
        }
        const int64_t count = 2 * std::min(across - tile % across, kLanes);
        FE_UNROLL
        for (int y = 0; y < 2; ++y) {
          const auto [even, odd] =
              outputs_of_points(columns[0][y], columns[1][y], columns[2][y], columns[3][y]);
          write_first(plane + place + y * pitch, shuffle<Interleaved<0>>(even, odd), count);
          write_first(plane + place + y * pitch + kLanes, shuffle<Interleaved<1>>(even, odd), count - kLanes);
        }
      });
    }
  }

  static FE_INLINE void write_first(Real* to, V v, int64_t count) {
    if (count >= kLanes)
      write(to, v);
    else if (count > 0)
      FirstWords(count * sizeof(Real) / 4).write(to, v);
  }

  Patches<Real>& patches_;
  const ConvolutionPlan& plan_;
  const int64_t input_rows_ = plan_.channels_at_once | 1;
  const Block<Real> inputs_ = patches_.take_block(kWinogradPoints * input_rows_, plan_.tiles() + kLanes - 1);
  const Block<Real> weights_ = patches_.take_block(kWinogradPoints * kWeightRows, plan_.channels_at_once);
  // By rows of filters, then by point, then by filter.
  const Block<Real> results_ = patches_.take_block(
      round_up(plan_.filters_in_item, kWinogradFilters) * kWinogradPoints + 1, plan_.tiles());
  const Block<Real> outputs_ = patches_.take_block(kWinogradFilters, plan_.plane + kLanes);
  const Block<Real> copy_ =
      patches_.take_block(plan_.has_weights_in_place ? 0 : kWinogradFilters, plan_.terms_at_once());
  Lopsided* const lopsided_ = patches_.template take<Lopsided>(kWinogradFilters * plan_.channels_at_once);
  int64_t lopsided_count_ = 0;
};
