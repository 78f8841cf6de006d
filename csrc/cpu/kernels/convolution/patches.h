// Moves a block between the tensors of a convolution and the planes in one thread's scratch memory.

// Calls body.operator()<Type>() for one of the types that compute in `Real`.
template <class Real, class Body>
FE_INLINE void with_float(Element type, const Body& body) {
  if constexpr (std::is_same_v<Real, double>)
    body.template operator()<Element::F64>();
  else if (type == Element::F16)
    body.template operator()<Element::F16>();
  else if (type == Element::BF16)
    body.template operator()<Element::BF16>();
  else
    body.template operator()<Element::F32>();
}

// Every other number from two vectors that share one, so that none past the last is read.
struct EvenOfOverlapping {
  static constexpr int from(int lane, int count) { return 2 * lane + (2 * lane >= count); }
};

// Where the numbers of one channel's planes lie in a tensor.
struct PlaneMap {
  struct Run {
    int64_t in_plane, in_tensor, count;
  };
  static constexpr int64_t kNowhere = INT64_MIN;

  Run* runs;
  int64_t* sources;                 // the same for each number, where channels are adjacent in the tensor
  int64_t run_count = 0, step = 0;  // the second within a run
};

template <class Real>
class Patches : public Carver<Real> {
  using V = Vector<Real>;
  using enum Convolution::Tensor;
  static constexpr int64_t kLanes = kWidth<Real>;

 public:
  Patches(const ConvolutionPlan& of_call, const ConvolutionJob& of_thread)
      : Carver<Real>(of_thread.scratch), plan(of_call), node(of_call.node), job(of_thread) {}

  void begin() {
    std::fill_n(patch.first, patch_numbers(), Real(0));
    for (int64_t channel = 0, *to = term_offsets; channel < plan.channels_at_once; ++channel) {
      for (const int64_t tap : plan.tap_in_patch) *to++ = channel * patch.pitch + tap;
    }
  }

  // From now on, the block with this number is read and written.
  void aim(int64_t block) {
    if (std::exchange(block_, block) == block) return;
    Extents first;
    for (int a = 0; a < Convolution::kAxes; ++a) {
      first[a] = block % plan.blocks[a] * plan.block[a];
      block /= plan.blocks[a];
      counts[a] = std::min(plan.block[a], node.axes[a].outputs - first[a]);
    }
    map_input(first);
    int64_t inside = 0;
    for (const PlaneMap::Run& run : std::span(of_input_.runs, of_input_.run_count)) inside += run.count;
    if (inside < plan.planes * plan.plane)
      std::fill_n(patch.first, patch_numbers(), Real(0));  // for the padding
    map_output(first);
  }

  // Up to this block's last output.
  int64_t columns() const {
    int64_t last = 0;
    for (int a = 0; a < Convolution::kAxes; ++a) last += (counts[a] - 1) * plan.pitch[a];
    return last + 1;
  }

  // The outputs of the block, in stretches without a gap.
  std::span<const PlaneMap::Run> output_runs() const {
    return {of_output_.runs, size_t(of_output_.run_count)};
  }

  // These three count channels through all the groups.
  void read_input(Range channels) const {
    with_float<Real>(node.type, [&]<Element Type>() {
      read_as<Type>(kInput, of_input_, node.input_stride, channels, plan.planes * plan.plane, patch);
    });
  }
  void read_output(Range channels, Block<Real> to) const {
    std::fill_n(to.first, channels.size() * to.pitch, Real(0));
    with_float<Real>(node.type, [&]<Element Type>() {
      read_as<Type>(kOutput, of_output_, node.output_stride, channels, columns(), to);
    });
  }
  void write_output(Range channels, Block<Real> from) const {
    with_float<Real>(node.type, [&]<Element Type>() { write_as<Type>(channels, from); });
  }

  // sums_at(place in a plane) gives a vector of them. Returns zeros if all are finite.
  template <Element Type, class Sums>
  FE_INLINE V write_channel(int64_t channel, const Sums& sums_at) const {
    using Stored = typename Format<Type>::Stored;
    const Real bias = node.has_bias ? Format<Type>::widen(at<Stored>(kBias)[channel * node.bias_stride]) : 0;
    Stored* const to = at<Stored>(kOutput) + channel * node.output_stride;
    const int64_t step = of_output_.step;
    V poison = {};
    for (const PlaneMap::Run run : std::span(of_output_.runs, of_output_.run_count))
      poison += write_run<Type>(sums_at, run.in_plane, bias, run.count, to + run.in_tensor, step);
    return poison;
  }

  int64_t offset_of_weights(int64_t group, Range filters, Range channels) const {
    return group * node.group_stride + filters.begin * node.filter_stride +
           channels.begin * node.channel_stride;
  }

  // One row for each filter, with the taps of some channels. It is the `copy`, unless they can be read where
  // they lie.
  Block<Real> weights(int64_t group, Range filters, Range channels, Block<Real> copy) const {
    const int64_t first = offset_of_weights(group, filters, channels);
    if (plan.has_weights_in_place) return {at<Real>(kWeights) + first, node.filter_stride};
    with_float<Real>(node.type, [&]<Element Type>() {
      const auto* const from = at<typename Format<Type>::Stored>(kWeights) + first;
      const int64_t taps = plan.tap_in_weights.size(), *const offsets = plan.tap_in_weights.data(),
                    stride = node.channel_stride;
      if (node.filter_stride == 1 && !plan.has_adjacent_weights) {
        for (int64_t term = 0; term < channels.size() * taps; ++term) {
          const auto* const source = from + term / taps * stride + offsets[term % taps];
          for (int64_t filter = 0; filter < filters.size(); ++filter)
            copy.row(filter)[term] = Format<Type>::widen(source[filter]);
        }
        return;
      }
      for (int64_t filter = 0; filter < filters.size(); ++filter) {
        const auto* const source = from + filter * node.filter_stride;
        Real* const to = copy.row(filter);
        if (plan.has_adjacent_weights) {
          for (int64_t i = 0; i < channels.size() * taps; i += kLineBytes / sizeof *source)
            prefetch_to_l2(source + kFiltersAhead * node.filter_stride + i);
          read_run<Type>(source, 1, channels.size() * taps, to);
          continue;
        }
        for (int64_t tap = 0; tap < taps; ++tap) {
          for (int64_t channel = 0, count = channels.size(), start = offsets[tap]; channel < count; ++channel)
            to[channel * taps + tap] = Format<Type>::widen(source[start + channel * stride]);
        }
      }
    });
    return copy;
  }

  template <class Stored>
  Stored* at(Convolution::Tensor tensor) const {
    return reinterpret_cast<Stored*>(job.tensors[tensor].data) + node.start[tensor];
  }

  template <Element Type, class Stored>
  static FE_INLINE void read_run(const Stored* from, int64_t step, int64_t count, Real* to) {
    if (step == 2 && count >= kLanes) {
      for (int64_t next = 0; next < count; next += kLanes) {
        const int64_t i = std::min(next, count - kLanes);
        write(to + i, shuffle<EvenOfOverlapping>(Format<Type>::load(from + 2 * i),
                                                 Format<Type>::load(from + 2 * i + kLanes - 1)));
      }
      return;
    }
    if (step != 1 || count < kLanes) {
      if constexpr (kHasMasks && std::is_same_v<Stored, Real>) {
        if (step == 1) return copy_words(to, from, count * sizeof(Real) / 4);
      }
      for (int64_t i = 0; i < count; ++i) to[i] = Format<Type>::widen(from[i * step]);
      return;
    }
    for (int64_t i = 0; i + kLanes < count; i += kLanes) write(to + i, Format<Type>::load(from + i));
    write(to + count - kLanes, Format<Type>::load(from + count - kLanes));
  }

  const ConvolutionPlan& plan;
  const Convolution& node;
  const ConvolutionJob& job;
  Extents counts = {};  // of this block's outputs
  // A vector may reach past a channel's planes, and past the last channel's.
  const Block<Real> patch = {this->take(patch_numbers()), pitch_for<Real>(plan.planes * plan.plane)};
  int64_t* const term_offsets = this->template take<int64_t>(plan.terms_at_once());

 private:
  int64_t patch_numbers() const {
    return plan.groups_in_item * plan.channels_at_once * pitch_for<Real>(plan.planes * plan.plane) +
           4 * kLanes;
  }

  // Some indices along one axis of a plane, and where the first one lies in the tensor.
  struct Stretch {
    int64_t first, count, in_tensor, stride;
  };
  using Stretches = std::array<Stretch, Convolution::kAxes>;

  void add_runs(PlaneMap& map, int64_t origin, Stretches along) const {
    const int inner = plan.axis_of_runs();
    if (ranges::any_of(along, [](const Stretch& stretch) { return stretch.count <= 0; })) return;
    const int64_t count = std::exchange(along[inner].count, 1);
    int64_t source = 0;
    for (int a = 0; a < Convolution::kAxes; ++a)
      origin += along[a].first * plan.pitch[a], source += along[a].in_tensor;
    map.step = along[inner].stride;
    for (int64_t n = 0; n < along[3].count; ++n) {
      for (int64_t z = 0; z < along[2].count; ++z) {
        for (int64_t y = 0; y < along[1].count; ++y) {
          const PlaneMap::Run run = {origin + n * plan.pitch[3] + z * plan.pitch[2] + y * plan.pitch[1],
                                     source + n * along[3].stride + z * along[2].stride + y * along[1].stride,
                                     count};
          PlaneMap::Run* const last = map.run_count > 0 ? &map.runs[map.run_count - 1] : nullptr;
          if (last && last->in_plane + last->count == run.in_plane &&
              last->in_tensor + last->count * map.step == run.in_tensor)
            last->count += count;
          else
            map.runs[map.run_count++] = run;
        }
      }
    }
  }

  static void list_sources(PlaneMap& map, int64_t numbers) {
    std::fill_n(map.sources, round_up(numbers, kLanes), PlaneMap::kNowhere);
    for (const PlaneMap::Run& run : std::span(map.runs, map.run_count)) {
      for (int64_t i = 0; i < run.count; ++i) map.sources[run.in_plane + i] = run.in_tensor + i * map.step;
    }
  }

  void map_input(const Extents& first) {
    of_input_.run_count = 0;
    for (int64_t plane = 0; plane < plan.planes; ++plane) {
      Stretches along;
      for (int64_t a = 0, rest = plane; a < Convolution::kAxes; rest /= plan.phases[a++].size()) {
        const Convolution::Axis& axis = node.axes[a];
        const int64_t start =
            first[a] * axis.step + plan.phases[a][rest % plan.phases[a].size()] - axis.padding;
        const int64_t begin = ceil_div(std::max<int64_t>(-start, 0), axis.step);
        const int64_t end =
            std::min(ceil_div(std::max<int64_t>(axis.inputs - start, 0), axis.step), plan.plane_shape[a]);
        along[a] = {begin, end - begin, (start + begin * axis.step) * axis.input_stride,
                    axis.step * axis.input_stride};
      }
      add_runs(of_input_, plane * plan.plane, along);
    }
    if (moves_in_squares(node.input_stride, {0, node.groups * node.input_channels}))
      list_sources(of_input_, plan.planes * plan.plane);
  }

  void map_output(const Extents& first) {
    Stretches along;
    for (int a = 0; a < Convolution::kAxes; ++a)
      along[a] = {0, counts[a], first[a] * node.axes[a].output_stride, node.axes[a].output_stride};
    of_output_.run_count = 0;
    add_runs(of_output_, 0, along);
    if (moves_in_squares(node.output_stride, {0, node.groups * node.output_channels}))
      list_sources(of_output_, plan.plane);
  }

  // Channels that are adjacent in the tensor move in squares, of which the last moves back.
  static bool moves_in_squares(int64_t channel_stride, Range channels) {
    return channel_stride == 1 && channels.size() >= kLanes;
  }

  template <Element Type>
  void read_as(Convolution::Tensor tensor, const PlaneMap& map, int64_t stride, Range channels,
               int64_t numbers, const Block<Real> to) const {
    const auto* const from = at<typename Format<Type>::Stored>(tensor) + channels.begin * stride;
    if (!moves_in_squares(stride, channels)) {
      for (int64_t channel = 0; channel < channels.size(); ++channel) {
        for (const PlaneMap::Run run : std::span(map.runs, map.run_count)) {
          const auto* const source = from + channel * stride + run.in_tensor;
          for (int64_t i = 0; map.step <= 2 && i < run.count * map.step; i += kLineBytes / sizeof *source)
            prefetch_to_l2(source + kChannelsAhead * stride + i);
          read_run<Type>(source, map.step, run.count, to.row(channel) + run.in_plane);
        }
      }
      return;
    }
    for (int64_t first = 0; first < numbers; first += kLanes) {
      for (int64_t next = 0; next < channels.size(); next += kLanes) {
        const int64_t channel = std::min(next, channels.size() - kLanes);
        V square[kLanes];
        FE_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          const int64_t source = map.sources[first + i];
          square[i] = source == PlaneMap::kNowhere ? V{} : Format<Type>::load(from + source + channel);
        }
        transpose<1>(square);
        FE_UNROLL
        for (int i = 0; i < kLanes; ++i) write(to.row(channel + i) + first, square[i]);
      }
    }
  }

  template <Element Type>
  void write_as(Range channels, const Block<Real> from) const {
    using F = Format<Type>;
    const PlaneMap& map = of_output_;
    auto* const to = at<typename F::Stored>(kOutput) + channels.begin * node.output_stride;
    const auto* const biases =
        node.has_bias ? at<typename F::Stored>(kBias) + channels.begin * node.bias_stride : nullptr;
    V poison = {};  // zero times a number is zero, unless that is not finite
    if (moves_in_squares(node.output_stride, channels)) {
      for (int64_t first = 0, end = columns(); first < end; first += kLanes) {
        for (int64_t next = 0; next < channels.size(); next += kLanes) {
          const int64_t channel = std::min(next, channels.size() - kLanes);
          const V bias = !biases                 ? V{}
                         : node.bias_stride == 1 ? F::load(biases + channel)
                                                 : repeat<V>(F::widen(*biases));
          V square[kLanes];
          FE_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = read<V>(from.row(channel + i) + first);
          transpose<1>(square);
          FE_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            if (map.sources[first + i] == PlaneMap::kNowhere) continue;
            poison += square[i] * 0;
            F::store(to + map.sources[first + i] + channel, square[i] + bias);
          }
        }
      }
    } else {
      for (int64_t channel = 0; channel < channels.size(); ++channel)
        poison +=
            write_channel<Type>(channels.begin + channel, [row = from.row(channel)](int64_t at)
                                                              FE_INLINE_LAMBDA { return read<V>(row + at); });
    }
    if (!all_lanes(poison == 0)) *job.is_in_doubt = true;
  }

  template <Element Type, class Sums, class Stored>
  static FE_INLINE V write_run(const Sums& sums_at, int64_t first, Real bias, int64_t count, Stored* to,
                               int64_t step) {
    V poison = {};
    for (int64_t next = 0; next < count; next += kLanes) {
      const int64_t i = std::max<int64_t>(std::min(next, count - kLanes), 0);
      const V sums = sums_at(first + i);
      poison += count < kLanes ? (lane_positions<V, 1>() < Real(count) ? sums * 0 : V{}) : sums * 0;
      if (step == 1 && count >= kLanes) {
        Format<Type>::store(to + i, sums + bias);
        continue;
      }
      Stored narrowed[kLanes];
      Format<Type>::store(narrowed, sums + bias);
      if (kHasMasks && step == 1 && sizeof(Stored) >= 4)
        return copy_words(to, narrowed, count * sizeof(Stored) / 4), poison;
      for (int64_t lane = next - i; lane < std::min(count, kLanes); ++lane)
        to[(i + lane) * step] = narrowed[lane];
    }
    return poison;
  }

  PlaneMap take_map(int64_t planes, int64_t channel_stride) {
    return {this->template take<PlaneMap::Run>(planes * plan.plane / plan.plane_shape[plan.axis_of_runs()]),
            this->template take<int64_t>(channel_stride == 1 ? round_up(planes * plan.plane, kLanes) : 0)};
  }

  static constexpr int64_t kChannelsAhead = 2, kFiltersAhead = 8;
  PlaneMap of_input_ = take_map(plan.planes, node.input_stride), of_output_ = take_map(1, node.output_stride);
  int64_t block_ = -1;
};
