// The weights' gradient: the dot of a filter's cotangent with the patch at each tap, added up over the
// blocks.

template <class Real>
class WeightGradient {
  using V = Vector<Real>;
  static constexpr int kLanes = kWidth<Real>, kRows = kGeometry.tile_vectors > 2 ? 4 : 2;

 public:
  explicit WeightGradient(Patches<Real>& patches) : patches_(patches), plan_(patches.plan) {}

  void run(const ConvolutionItem& item) {
    const Convolution& node = plan_.node;
    const int64_t rows = item.filters.size(), terms = item.channels.size() * node.taps();
    std::fill_n(sums_.first, item.groups.size() * rows * sums_.pitch, Real(0));
    for (int64_t block = item.blocks.begin; block < item.blocks.end; ++block) {
      patches_.aim(block);
      patches_.read_input(through_groups(item.groups, node.input_channels, item.channels));
      patches_.read_output(through_groups(item.groups, node.output_channels, item.filters), cotangents_);
      for (int64_t member = 0; member < item.groups.size(); ++member) {
        const Real* const patch = patches_.patch.row(member * item.channels.size());
        int64_t row = member * rows;
        for (; row + kRows <= (member + 1) * rows; row += kRows) add_dots<kRows, 4>(row, patch, terms);
        for (; row < (member + 1) * rows; ++row) add_dots<1, 4>(row, patch, terms);
      }
    }
    for (int64_t row = 0; row < item.groups.size() * rows; ++row) {
      const int64_t filter =
          (item.groups.begin + row / rows) * node.output_channels + item.filters.begin + row % rows;
      if (plan_.parts == 1)
        store(plan_, patches_.job, filter, item.channels, sums_.row(row));
      else
        std::copy_n(sums_.row(row), terms,
                    partial(plan_, patches_.job, item.part, filter) + item.channels.begin * node.taps());
    }
  }

  // In a fixed order, so that results repeat.
  static void merge(const ConvolutionPlan& plan, const ConvolutionJob& job) {
    const int64_t terms = plan.node.input_channels * plan.node.taps();
    for (int64_t filter = 0; filter < plan.node.groups * plan.node.output_channels; ++filter) {
      Real* const total = partial(plan, job, 0, filter);
      for (int64_t part = 1; part < plan.parts; ++part)
        std::transform(total, total + terms, partial(plan, job, part, filter), total, std::plus());
      store(plan, job, filter, {0, plan.node.input_channels}, total);
    }
  }

 private:
  static Real* partial(const ConvolutionPlan& plan, const ConvolutionJob& job, int64_t part, int64_t filter) {
    const Convolution& node = plan.node;
    return reinterpret_cast<Real*>(job.partials) +
           (part * node.groups * node.output_channels + filter) * node.input_channels * node.taps();
  }

  // The filter counts through all the groups.
  static void store(const ConvolutionPlan& plan, const ConvolutionJob& job, int64_t filter, Range channels,
                    const Real* sums) {
    const Convolution& node = plan.node;
    bool are_finite = true;
    with_float<Real>(node.type, [&]<Element Type>() {
      auto* const to =
          reinterpret_cast<typename Format<Type>::Stored*>(job.tensors[Convolution::kWeights].data) +
          filter / node.output_channels * node.group_stride +
          filter % node.output_channels * node.filter_stride;
      for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
        for (const int64_t tap : plan.tap_in_weights) {
          are_finite &= *sums - *sums == 0;
          to[channel * node.channel_stride + tap] = Format<Type>::narrow(*sums++);
        }
      }
    });
    if (!are_finite) *job.is_in_doubt = true;
  }

  template <int Rows, int Terms>
  void add_dots(int64_t first_row, const Real* patch, int64_t terms) const {
    const Block<Real> cotangents = cotangents_.from(first_row);
    const int64_t columns = patches_.columns();
    for (int64_t first = 0; first < terms; first += Terms) {
      const Real* taps[Terms];  // past the end, the last one again
      FE_UNROLL
      for (int term = 0; term < Terms; ++term)
        taps[term] = patch + patches_.term_offsets[std::min(first + term, terms - 1)];
      V sums[Rows * Terms] = {};
      for (int64_t column = 0; column < columns; column += kLanes) {
        FE_UNROLL
        for (int term = 0; term < Terms; ++term) {
          V inputs = read<V>(taps[term] + column);
          keep_in_register(inputs);
          FE_UNROLL
          for (int row = 0; row < Rows; ++row)
            sums[row * Terms + term] += inputs * read<V>(cotangents.row(row) + column);
        }
      }
      Real dots[Rows * Terms];
      add_across<Arithmetic, 1, Rows * Terms>(sums, dots);
      FE_UNROLL
      for (int n = 0; n < Rows * Terms; ++n) sums_.row(first_row + n / Terms)[first + n % Terms] += dots[n];
    }
  }

  Patches<Real>& patches_;
  const ConvolutionPlan& plan_;
  const int64_t rows_ = plan_.groups_in_item * plan_.filters_in_item;
  const Block<Real> cotangents_ = patches_.take_block(rows_, plan_.columns),
                    sums_ = patches_.take_block(rows_, plan_.terms_at_once() + 4);
};
