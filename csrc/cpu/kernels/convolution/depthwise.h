// Each channel has one short kernel of its own. There is so little to multiply that the sums go straight from
// their registers to the output.

template <class Real>
class Depthwise {
  using V = Vector<Real>;

 public:
  explicit Depthwise(Patches<Real>& patches) : patches_(patches), plan_(patches.plan) {}

  void run(const ConvolutionItem& item) {
    patches_.aim(item.blocks.begin);
    patches_.read_input(item.groups);
    with_float<Real>(plan_.node.type,
                     [&]<Element Type>() { write_with<Type, kMostDepthwiseTaps>(item.groups); });
  }

 private:
  // The count of taps is a constant, so that they stay in registers.
  template <Element Type, int Taps>
  void write_with(Range channels) const {
    if constexpr (Taps > kLeastDepthwiseTaps) {
      if (plan_.node.taps() < Taps) return write_with<Type, Taps - 1>(channels);
    }
    std::array<int64_t, Taps> in_patch, in_weights;
    std::copy_n(plan_.tap_in_patch.data(), Taps, in_patch.data());
    std::copy_n(plan_.tap_in_weights.data(), Taps, in_weights.data());
    const auto* const weights = patches_.template at<typename Format<Type>::Stored>(Convolution::kWeights);
    V poison = {};
    for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
      const Real* const plane = patches_.patch.row(channel - channels.begin);
      V taps[Taps];
      FE_UNROLL
      for (int tap = 0; tap < Taps; ++tap)
        taps[tap] =
            repeat<V>(Format<Type>::widen(weights[channel * plan_.node.group_stride + in_weights[tap]]));
      poison += patches_.template write_channel<Type>(channel, [&](int64_t at) FE_INLINE_LAMBDA {
        V sum = {};
        FE_UNROLL
        for (int tap = 0; tap < Taps; ++tap) sum += taps[tap] * read<V>(plane + at + in_patch[tap]);
        return sum;
      });
    }
    if (!all_lanes(poison == 0)) *patches_.job.is_in_doubt = true;
  }

  Patches<Real>& patches_;
  const ConvolutionPlan& plan_;
};
