// outputs = weights x patch, for a few channels at a time.

// The channels of an item's groups, counted through all groups.
FE_INLINE Range through_groups(Range groups, int64_t channels_in_group, Range within) {
  return {groups.begin * channels_in_group + within.begin, (groups.end - 1) * channels_in_group + within.end};
}

template <class Real>
class Direct {
 public:
  explicit Direct(Patches<Real>& patches) : patches_(patches), plan_(patches.plan) {}

  void run(const ConvolutionItem& item) {
    const Convolution& node = plan_.node;
    patches_.aim(item.blocks.begin);
    const int64_t vectors = ceil_div(patches_.columns(), kWidth<Real>), rows = item.filters.size();
    for (int64_t first = 0; first < node.input_channels; first += plan_.channels_at_once) {
      const Range channels = {first, std::min(first + plan_.channels_at_once, node.input_channels)};
      patches_.read_input(through_groups(item.groups, node.input_channels, channels));
      for (int64_t member = 0; member < item.groups.size(); ++member) {
        const std::array wanted = {item.groups.begin + member, item.filters.begin, first};
        if (std::exchange(held_, wanted) != wanted)
          weights_ = patches_.weights(wanted[0], item.filters, channels, copy_);
        BlockMultiplier<Real, false, Extra::ListedRight>::run(
            {.left = weights_,
             .right = patches_.patch.from(member * channels.size()),
             .result = outputs_.from(member * rows),
             .rows = rows,
             .terms = channels.size() * std::ssize(plan_.tap_in_patch),
             .vectors = vectors,
             .adds = first > 0,
             .right_rows = patches_.term_offsets});
      }
    }
    patches_.write_output(through_groups(item.groups, node.output_channels, item.filters), outputs_);
  }

 private:
  Patches<Real>& patches_;
  const ConvolutionPlan& plan_;
  const Block<Real> outputs_ =
      patches_.take_block(plan_.groups_in_item * plan_.filters_in_item, plan_.columns + kWidth<Real>);
  const Block<Real> copy_ =
      patches_.take_block(plan_.has_weights_in_place ? 0 : plan_.filters_in_item, plan_.terms_at_once());
  Block<Real> weights_ = {};
  std::array<int64_t, 3> held_ = {-1};  // the group, filter and channel at which those begin
};
