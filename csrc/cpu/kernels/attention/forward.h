// Forward, with vectors along the queries.

template <class Number>
class Forward {
 public:
  using Real = Number;

  explicit Forward(Mover<Real>& mover) : mover_(mover), plan_(mover.plan), scores_(mover) {}

  void run(const AttentionItem& item) {
    scores_.take_queries(item.queries);
    const int64_t panels = scores_.panels().size(), end = std::min(item.keys.end, scores_.end_of_keys());
    std::fill_n(outputs_, panels * output_rows_ * kPanel, Real(0));
    std::fill_n(greatest_, panels * kPanel, kHidden<Real>);
    std::fill_n(sums_, panels * kPanel, Real(0));
    for (int64_t first = item.keys.begin; first < end && !mover_.job.should_stop();
         first += plan_.key_block) {
      const Range block = {first, std::min(first + plan_.key_block, end)};
      scores_.take_keys(block);
      if (plan_.in_pairs) pair_rows(scores_.values, block.size(), plan_.width, scores_.values);
      for (const Panel& panel : scores_.panels()) {
        if (const Range seen = scores_.visible(panel); seen.size() > 0)
          add_keys(panel, seen, seen.begin - first);
      }
    }
    for (const Panel& panel : scores_.panels()) {
      Real* const greatest = greatest_ + panel.index * kPanel;
      for (int64_t lane = 0; lane < kPanel; ++lane) greatest[lane] *= unit_;
      transpose_block(outputs_of(panel), plan_.width, panel.queries.size(), mover_.staging);
      mover_.deliver(panel.queries, item.keys, mover_.staging, greatest, sums_ + panel.index * kPanel);
    }
  }

 private:
  using V = Vector<Real>;
  using Panel = typename Scores<Real>::Panel;
  static constexpr int64_t kLanes = kWidth<Real>, kPanel = Mover<Real>::kPanel;
  static constexpr int kRowsAtOnce = 4;

  Block<Real> outputs_of(const Panel& panel) const {
    return {outputs_ + panel.index * output_rows_ * kPanel, kPanel};
  }

  void add_keys(const Panel& panel, Range seen, int64_t first_row) {
    scores_.compute(panel, seen, weights_, !scores_.may_leave_unscaled());
    const int64_t rows = round_up(seen.size(), kRowsAtOnce);
    std::fill(weights_ + seen.size() * kPanel, weights_ + rows * kPanel, kHidden<Real>);
    Real factors[kPanel];
    for (int64_t column = 0; column < panel.vectors * kLanes; column += kLanes) {
      const int64_t query = panel.index * kPanel + column;
      write(factors + column, plan_.in_pairs ? weigh<true>(weights_ + column, rows, query)
                                             : weigh<false>(weights_ + column, rows, query));
    }
    multiply<true, Real>({scores_.values.from(plan_.in_pairs ? first_row / 2 : first_row),
                          {weights_, kPanel},
                          outputs_of(panel),
                          plan_.width,
                          seen.size(),
                          panel.vectors,
                          true,
                          factors},
                         plan_.in_pairs);
  }

  // Turns one vector's scores into weights. Returns the factor that brings earlier outputs to the same scale.
  template <bool InPairs>
  V weigh(Real* scores, int64_t rows, int64_t query) const {
    const Real unit = unit_;
    const V before = read<V>(greatest_ + query);
    V most[kRowsAtOnce] = {before, before, before, before}, sums[kRowsAtOnce] = {};
    for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
      FE_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i)
        most[i] = greater_of(most[i], read<V>(scores + (row + i) * kPanel));
    }
    const V greatest = greater_of(greater_of(most[0], most[1]), greater_of(most[2], most[3]));
    const V shift = greatest == kHidden<Real> ? V{} : greatest;
    for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
      V weights[kRowsAtOnce];
      FE_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i)
        sums[i] += weights[i] = weight_of(read<V>(scores + (row + i) * kPanel) - shift, unit);
      FE_UNROLL
      for (int i = 0; i < kRowsAtOnce; i += 1 + InPairs)
        write(scores + (InPairs ? row / 2 + i / 2 : row + i) * kPanel,
              InPairs ? as_pair(weights[i], weights[i | 1]) : weights[i]);
    }
    const V factor = weight_of(before - shift, unit);
    write(greatest_ + query, greatest);
    write(sums_ + query, read<V>(sums_ + query) * factor + ((sums[0] + sums[1]) + (sums[2] + sums[3])));
    return factor;
  }

  Mover<Real>& mover_;
  const AttentionPlan& plan_;
  Scores<Real> scores_;
  const Real unit_ = scores_.may_leave_unscaled() ? *plan_.node.options.scale : 1;  // of the scores
  const int64_t output_rows_ = round_up(plan_.width, kLanes);
  Real* const weights_ = mover_.take(round_up(plan_.key_block, kRowsAtOnce) * kPanel);
  Real* const outputs_ = mover_.take(scores_.most_panels() * output_rows_ * kPanel);
  Real* const greatest_ = mover_.take(scores_.most_panels() * kPanel);
  Real* const sums_ = mover_.take(scores_.most_panels() * kPanel);
};
