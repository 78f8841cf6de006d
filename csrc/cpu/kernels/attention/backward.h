// Backward, which computes the scores again. With the weights W, the cotangent C and the output O:
//
//   slopes = W * (values x C - sum(C * O))        which is the gradient of the scores, and so of the bias
//   the values' gradient = W x C,  the keys' = slopes x queries,  the queries' = keys x slopes

template <class Number>
class Backward {
  using enum Attention::Tensor;

 public:
  using Real = Number;

  explicit Backward(Mover<Real>& mover) : mover_(mover), plan_(mover.plan), scores_(mover) {}

  void run(const AttentionItem& item) {
    item_ = item;
    if (item.for_keys) {
      std::fill_n(key_gradients_.first, item.keys.size() * key_gradients_.pitch, Real(0));
      std::fill_n(value_gradients_.first, item.keys.size() * value_gradients_.pitch, Real(0));
    }
    for (int64_t first = item.queries.begin; first < item.queries.end; first += plan_.query_block)
      run_queries({first, std::min(first + plan_.query_block, item.queries.end)});
    const Real one = 1;
    for (int64_t first = item.keys.begin; first < item.keys.end && item.for_keys; first += plan_.key_block) {
      const Range block = {first, std::min(first + plan_.key_block, item.keys.end)};
      mover_.write_rows(kKeyGradient, block, key_gradients_.from(first - item.keys.begin), &biasing_.scale,
                        0);
      mover_.write_rows(kValueGradient, block, value_gradients_.from(first - item.keys.begin), &one, 0);
    }
  }

 private:
  using V = Vector<Real>;
  using Panel = typename Scores<Real>::Panel;
  static constexpr int64_t kLanes = kWidth<Real>, kPanel = Mover<Real>::kPanel;

  // For each query of a panel.
  struct Rows {
    Real greatest[kPanel], rest_of_log[kPanel], mean_slope[kPanel];
  };

  Block<Real> cotangent_panel(const Panel& panel) const {
    return {cotangent_panels_ + panel.index * round_up(plan_.width, kLanes) * kPanel, kPanel};
  }
  Block<Real> gradient_panel(const Panel& panel) const {
    return {query_gradients_ + panel.index * round_up(plan_.depth, kLanes) * kPanel, kPanel};
  }

  void run_queries(Range queries) {
    scores_.take_queries(queries);
    for (const Panel& panel : scores_.panels()) take_panel(panel);
    const int64_t end = std::min(item_.keys.end, scores_.end_of_keys());
    for (int64_t first = item_.keys.begin; first < end && !mover_.job.should_stop();
         first += plan_.key_block) {
      const Range block = {first, std::min(first + plan_.key_block, end)};
      scores_.take_keys(block);
      if (plan_.in_pairs) {
        pair_columns(scores_.values, block.size(), plan_.width, scores_.values);
        pair_rows(scores_.keys, block.size(), plan_.depth, scores_.keys);
      }
      for (const Panel& panel : scores_.panels()) {
        if (const Range seen = scores_.visible(panel); seen.size() > 0)
          add_keys(panel, seen, seen.begin - first);
      }
    }
    if (!item_.for_queries) return;
    for (const Panel& panel : scores_.panels()) {
      transpose_block(gradient_panel(panel), plan_.depth, panel.queries.size(), mover_.staging);
      mover_.write_rows(kQueryGradient, panel.queries, mover_.staging, &biasing_.scale, 0);
    }
  }

  void take_panel(const Panel& panel) {
    const Block<Real> cotangents = cotangents_.from(panel.index * kPanel),
                      queries = queries_.from(panel.index * kPanel);
    if (item_.for_keys) mover_.read_rows(kQuery, panel.queries, queries);
    mover_.read_rows(kCotangent, panel.queries, cotangents);
    mover_.read_rows(kOutput, panel.queries, mover_.staging);
    Rows& rows = rows_[panel.index] = {};
    const int64_t* const at = mover_.offsets(kLogSum, panel.queries);
    const Real* const logs = reinterpret_cast<const Real*>(mover_.origin(kLogSum));
    for (int64_t row = 0; row < panel.queries.size(); ++row) {
      V sum = {};
      for (int64_t column = 0; column < plan_.width; column += kLanes)
        sum += read<V>(cotangents.row(row) + column) * read<V>(mover_.staging.row(row) + column);
      add_across<Arithmetic, 1, 1>(&sum, rows.mean_slope + row);
      if (!std::isfinite(rows.mean_slope[row])) scores_.skip_no_keys(panel);
      mover_.check_log(rows.greatest[row] = logs[at[row]]);
      if (plan_.node.has_log_in_parts) rows.rest_of_log[row] = logs[at[row] + 1];
    }
    Mover<Real>::make_panel(cotangents, panel.queries.size(), plan_.width, cotangent_panel(panel).first);
    if (plan_.in_pairs) {
      pair_rows(cotangent_panel(panel), plan_.width, panel.vectors * kLanes, cotangent_panel(panel));
      pair_rows(cotangents, panel.queries.size(), plan_.width, cotangents);
      if (item_.for_keys) pair_rows(queries, panel.queries.size(), plan_.depth, queries);
    }
    std::fill_n(gradient_panel(panel).first, round_up(plan_.depth, kLanes) * kPanel, Real(0));
  }

  void add_keys(const Panel& panel, Range seen, int64_t first_row) {
    const Block<Real> weights = {weights_, kPanel}, slopes = {slopes_, kPanel};
    scores_.compute(panel, seen, weights_, true);
    multiply<false, Real>({scores_.values.from(first_row), cotangent_panel(panel), slopes, seen.size(),
                           plan_.width, panel.vectors},
                          plan_.in_pairs);
    find_slopes(panel, seen);
    if (item_.for_queries) add_to_queries(panel, seen.size(), first_row);
    if (!item_.for_keys) return;
    if (plan_.node.has(kBiasGradient)) add_to_bias(panel, seen);
    const int64_t key = seen.begin - item_.keys.begin, query = panel.index * kPanel;
    add_to_keys({weights, cotangents_.from(query), value_gradients_.from(key), seen.size(),
                 panel.queries.size(), ceil_div(plan_.width, kLanes), true});
    add_to_keys({slopes, queries_.from(query), key_gradients_.from(key), seen.size(), panel.queries.size(),
                 ceil_div(plan_.depth, kLanes), true});
  }

  void add_to_queries(const Panel& panel, int64_t keys, int64_t first_row) const {
    const Block<Real> slopes = {slopes_, kPanel}, paired = {paired_slopes_, kPanel};
    if (plan_.in_pairs) pair_rows(slopes, keys, panel.vectors * kLanes, paired);
    multiply<true, Real>(
        {scores_.keys.from(plan_.in_pairs ? first_row / 2 : first_row), plan_.in_pairs ? paired : slopes,
         gradient_panel(panel), plan_.depth, keys, panel.vectors, true},
        plan_.in_pairs);
  }

  // The product sums over a panel's queries. In pairs, its left factor is used up.
  void add_to_keys(const BlockProduct<Real>& product) const {
    if (plan_.in_pairs) {
      for (int64_t key = 0; key < product.rows && product.terms % 2; ++key)
        product.left.row(key)[product.terms] = 0;
      pair_columns(product.left, product.rows, product.terms, product.left);
    }
    multiply<false, Real>(product, plan_.in_pairs);
  }

  void find_slopes(const Panel& panel, Range seen) {
    const Rows& rows = rows_[panel.index];
    Real *const weights = weights_, *const slopes = slopes_;
    for (int64_t column = 0; column < panel.vectors * kLanes; column += kLanes) {
      const V greatest = read<V>(rows.greatest + column), rest = read<V>(rows.rest_of_log + column),
              mean = read<V>(rows.mean_slope + column);
      for (int64_t at = column; at < seen.size() * kPanel; at += kPanel) {
        const V weight = weight_of(read<V>(weights + at) - greatest - rest, Real(1));
        write(weights + at, weight);
        write(slopes + at, weight * (read<V>(slopes + at) - mean));
      }
    }
    if (!biasing_.fills) return;
    const Real* const bias =
        scores_.bias_panel(panel, seen);  // a score that was filled in depends on nothing
    Scores<Real>::for_each_vector(panel, seen.size(), [=](int64_t at) FE_INLINE_LAMBDA {
      write(slopes + at, read<V>(bias + at) == 0 ? read<V>(slopes + at) : V{});
    });
  }

  void add_to_bias(const Panel& panel, Range seen) const {
    Real* const gradient =
        reinterpret_cast<Real*>(mover_.origin(kBiasGradient)) + item_.bias_copy * plan_.node.bias_copy_stride;
    const int64_t* const queries = mover_.offsets(kBiasGradient, panel.queries);
    const int64_t* const keys = mover_.key_offsets(kBiasGradient, seen);
    const int64_t count = panel.queries.size();
    int64_t run = 1;
    while (run < count && queries[run] == queries[0] + run) ++run;
    for (int64_t key = 0; key < seen.size(); ++key) {
      const Real* const from = slopes_ + key * kPanel;
      int64_t query = 0;
      for (Real* to = gradient + keys[key] + queries[0]; query + kLanes <= run; query += kLanes)
        write(to + query, read<V>(to + query) + read<V>(from + query));
      for (; query < count; ++query) gradient[keys[key] + queries[query]] += from[query];
    }
  }

  Mover<Real>& mover_;
  const AttentionPlan& plan_;
  Scores<Real> scores_;
  const Biasing<Real> biasing_{plan_.node};
  AttentionItem item_ = {};
  const int64_t most_queries_ = scores_.most_panels() * kPanel;
  Real* const weights_ = mover_.take(plan_.key_block * kPanel);
  Real* const slopes_ = mover_.take(plan_.key_block * kPanel);
  Real* const paired_slopes_ = mover_.take(plan_.in_pairs ? ceil_div(plan_.key_block, 2) * kPanel : 0);
  Rows* const rows_ = mover_.template take<Rows>(scores_.most_panels());
  Real* const cotangent_panels_ = mover_.take(most_queries_ * round_up(plan_.width, kLanes));
  Real* const query_gradients_ = mover_.take(most_queries_ * round_up(plan_.depth, kLanes));
  const Block<Real> queries_ = mover_.take_block(most_queries_, plan_.depth),
                    cotangents_ = mover_.take_block(most_queries_, plan_.width);
  const Block<Real> key_gradients_ = mover_.take_block(plan_.key_part, plan_.depth),
                    value_gradients_ = mover_.take_block(plan_.key_part, plan_.width);
};
