// The scores of a block of queries against a block of keys, a panel at a time. Each key has a row.

// What turns the product of a query and a key into its score.
template <class Real>
struct Biasing {
  explicit Biasing(const Attention& node)
      : scale(*node.options.scale),
        fill(node.options.fill.value_or(0)),
        fills(node.options.fill && node.types[Attention::kBias] == Element::Bool) {}

  template <class V>
  FE_INLINE V operator()(V product, V bias) const {
    const V score = product * scale + bias;
    return !fills ? score : bias == kHidden<Real> ? repeat<V>(fill) : score;
  }
  bool may_hide() const { return !fills || fill == kHidden<Real>; }

  Real scale, fill;
  bool fills;
};

// Finds the runs of false or of minus infinity in a row of a bias, by their bits.
class HiddenRuns {
 public:
  explicit HiddenRuns(Element type)
      : item_(bytes_of(type)),
        pattern_(type == Element::Bool   ? 0
                 : type == Element::F16  ? 0xfc00fc00fc00fc00
                 : type == Element::BF16 ? 0xff80ff80ff80ff80
                 : type == Element::F32  ? 0xff800000ff800000
                                         : 0xfff0000000000000) {}

  // How many of the keys are hidden in a row, from the first on or from the last back.
  template <bool FromLast>
  int64_t count(const char* row, Range keys) const {
    using V = Vector<uint64_t>;
    const int64_t bytes = keys.size() * item_;
    int64_t run = 0;
    const auto next = [&](int64_t size) FE_INLINE_LAMBDA {
      return row + keys.begin * item_ + (FromLast ? bytes - run - size : run);
    };
    while (run + int64_t(sizeof(V)) <= bytes && all_lanes(read<V>(next(sizeof(V))) == pattern_))
      run += sizeof(V);
    while (run + 8 <= bytes && read<uint64_t>(next(8)) == pattern_) run += 8;
    while (run < bytes && uint8_t(*next(1)) == uint8_t(pattern_ >> (FromLast ? 7 - run % 8 : run % 8) * 8))
      ++run;
    return run >> std::countr_zero(uint64_t(item_));
  }

 private:
  int64_t item_;
  uint64_t pattern_;
};

template <class Real>
class Scores {
  using V = Vector<Real>;
  using enum Attention::Tensor;
  static constexpr int64_t kLanes = kWidth<Real>, kPanel = Mover<Real>::kPanel;

 public:
  struct Panel {
    int64_t index;
    Range queries;
    int64_t vectors;
    Range by_position, by_bias;  // the keys that some query may see
    int64_t seen_by_all;         // the keys before this one, as far as positions go
  };

  explicit Scores(Mover<Real>& mover) : mover_(mover), plan_(mover.plan) {}

  int64_t most_panels() const { return ceil_div(plan_.query_block, kPanel); }
  std::span<const Panel> panels() const { return {panels_, panel_count_}; }
  // Where no bias has to be added, the scale can wait for the exponential.
  bool may_leave_unscaled() const {
    return !plan_.node.has(kBias) && biasing_.scale > Real(1e-9) && biasing_.scale < Real(1e9);
  }

  void take_queries(Range queries) {
    if (panel_count_ == 0) std::fill_n(bias_tags_, plan_.bias_slots, BiasTag{});
    panel_count_ = 0;
    are_queries_finite_ = true;
    for (int64_t first = queries.begin; first < queries.end; first = panels_[panel_count_++].queries.end) {
      const int64_t vectors = even_piece(ceil_div(queries.end - first, kLanes), kGeometry.tile_vectors);
      Panel& panel = panels_[panel_count_] = {int64_t(panel_count_),
                                              {first, std::min(first + vectors * kLanes, queries.end)},
                                              vectors,
                                              {0, plan_.key_count},
                                              {0, plan_.key_count},
                                              plan_.key_count};
      if (plan_.node.options.causal >= 0) find_positions(panel);
      if (may_skip_) trim_by_bias(panel);
      mover_.read_rows(kQuery, panel.queries, mover_.staging);
      are_queries_finite_ &= !may_skip_ || is_finite(mover_.staging, panel.queries.size(), plan_.depth);
      Mover<Real>::make_panel(mover_.staging, panel.queries.size(), plan_.depth, query_panel(panel).first);
      if (plan_.in_pairs) pair_rows(query_panel(panel), plan_.depth, vectors * kLanes, query_panel(panel));
    }
  }

  // Zero times a NaN is a NaN, so hidden keys count too where a cotangent has one.
  void skip_no_keys(const Panel& panel) {
    panels_[panel.index].by_position = {0, plan_.key_count};
    are_queries_finite_ = false;
  }

  // No query of the block sees a later key.
  int64_t end_of_keys() const {
    int64_t end = 0;
    for (const Panel& panel : panels()) end = std::max(end, panel.by_position.end);
    return end;
  }

  void take_keys(Range block) {
    block_ = block;
    mover_.read_rows(kKey, block, keys);
    mover_.read_rows(kValue, block, values);
    // Zero times a NaN is a NaN, so a hidden key still counts if it has one.
    skips_ = may_skip_ && are_queries_finite_ && is_finite(keys, block.size(), plan_.depth) &&
             is_finite(values, block.size(), plan_.width);
    if (plan_.in_pairs) pair_columns(keys, block.size(), plan_.depth, paired_keys_);
  }

  // The keys of the block that the panel has to multiply. They begin at an even row, and may be none.
  Range visible(const Panel& panel) const {
    Range seen = block_.within(panel.by_position);
    if (skips_) seen = seen.within(panel.by_bias);
    if (seen.size() <= 0 || (skips_ && is_hidden(panel, seen))) return {0, 0};
    return {seen.begin - (seen.begin - block_.begin) % 2, seen.end};
  }

  void compute(const Panel& panel, Range seen, Real* scores, bool scales) {
    multiply<false, Real>({(plan_.in_pairs ? paired_keys_ : keys).from(seen.begin - block_.begin),
                           query_panel(panel),
                           {scores, kPanel},
                           seen.size(),
                           plan_.depth,
                           panel.vectors},
                          plan_.in_pairs);
    const Biasing<Real> biasing = biasing_;
    if (plan_.node.has(kBias)) {
      const Real* const bias = bias_panel(panel, seen);
      for_each_vector(panel, seen.size(), [=](int64_t at) FE_INLINE_LAMBDA {
        write(scores + at, biasing(read<V>(scores + at), read<V>(bias + at)));
      });
    } else if (scales) {
      for_each_vector(panel, seen.size(), [=](int64_t at) FE_INLINE_LAMBDA {
        write(scores + at, read<V>(scores + at) * biasing.scale);
      });
    }
    if (seen.end > panel.seen_by_all) hide_later_keys(panel, seen, scores);
  }

  // Laid out as the scores are. A small bias is transposed only once for all the matrices that share it.
  const Real* bias_panel(const Panel& panel, Range seen) {
    const int64_t* const rows = mover_.offsets(kBias, panel.queries);
    const bool is_one_row =
        std::all_of(rows, rows + panel.queries.size(), [&](int64_t row) { return row == rows[0]; });
    const BiasTag tag = {mover_.origin(kBias), is_one_row ? rows[0] : panel.queries.begin,
                         is_one_row ? -1 : panel.queries.end, seen.begin, seen.end};
    const int64_t slot =
        (block_.begin / plan_.key_block * most_panels() + (is_one_row ? 0 : panel.index)) % plan_.bias_slots;
    Real* const bias = biases_ + slot * round_up(plan_.key_block, kLanes) * kPanel;
    if (std::exchange(bias_tags_[slot], tag) == tag) return bias;
    mover_.read_bias({panel.queries.begin, is_one_row ? panel.queries.begin + 1 : panel.queries.end}, seen,
                     mover_.staging);
    if (!is_one_row) Mover<Real>::make_panel(mover_.staging, panel.queries.size(), seen.size(), bias);
    for (int64_t key = 0; is_one_row && key < seen.size(); ++key)
      std::fill_n(bias + key * kPanel, kPanel, mover_.staging.first[key]);
    return bias;
  }

  template <class Visit>
  static FE_INLINE void for_each_vector(const Panel& panel, int64_t rows, const Visit& visit) {
    for (int64_t column = 0, end = panel.vectors * kLanes; column < end; column += kLanes) {
      for (int64_t row = 0; row < rows; ++row) visit(row * kPanel + column);
    }
  }

 private:
  // What a slot holds.
  struct BiasTag {
    const char* origin;
    int64_t first_query, end_of_queries, first_key, end_of_keys;  // or the offset of the only row, and -1

    bool operator==(const BiasTag&) const = default;
  };

  Block<Real> query_panel(const Panel& panel) const {
    return {queries_ + panel.index * round_up(plan_.depth, kLanes) * kPanel, kPanel};
  }

  // The position is the innermost axis of the queries, so it wraps where another head begins.
  void find_positions(Panel& panel) const {
    const int64_t length = plan_.queries[0].size, first = panel.queries.begin % length,
                  end = first + panel.queries.size();
    panel.by_position.end = std::min({end, length, plan_.key_count});
    panel.seen_by_all = end > length ? 1 : first + 1;
  }

  void hide_later_keys(const Panel& panel, Range seen, Real* scores) const {
    const int64_t length = plan_.queries[0].size;
    Real last_rows[kPanel];
    for (int64_t lane = 0, position = panel.queries.begin % length; lane < kPanel; ++lane) {
      last_rows[lane] = std::clamp<int64_t>(position - seen.begin, -1, seen.size());
      if (++position == length) position = 0;
    }
    for (int64_t column = 0; column < panel.vectors * kLanes; column += kLanes) {
      const V last_row = read<V>(last_rows + column);
      for (int64_t row = std::max<int64_t>(panel.seen_by_all - seen.begin, 0); row < seen.size(); ++row) {
        Real* const at = scores + row * kPanel + column;
        write(at, last_row < Real(row) ? repeat<V>(kHidden<Real>) : read<V>(at));
      }
    }
  }

  // Calls visit(row of the bias) for each different one, until that returns false.
  template <class Visit>
  bool for_each_row(const Panel& panel, const Visit& visit) const {
    const int64_t *const rows = mover_.offsets(kBias, panel.queries),
                         item = bytes_of(*plan_.node.types[kBias]);
    const char* const origin = mover_.origin(kBias);
    for (int64_t row = 0; row < panel.queries.size(); ++row) {
      if ((row == 0 || rows[row] != rows[row - 1]) && !visit(origin + rows[row] * item)) return false;
    }
    return true;
  }

  void trim_by_bias(Panel& panel) const {
    const int64_t keys_in_all = panel.by_position.end;
    Range seen = {keys_in_all, 0};
    for_each_row(panel, [&](const char* row) {
      seen.begin = hidden_.count<false>(row, {0, seen.begin});
      seen.end = keys_in_all - hidden_.count<true>(row, {seen.end, keys_in_all});
      return seen.size() < keys_in_all;
    });
    panel.by_bias = seen;
  }

  bool is_hidden(const Panel& panel, Range seen) const {
    return for_each_row(panel,
                        [&](const char* row) { return hidden_.count<false>(row, seen) == seen.size(); });
  }

  Mover<Real>& mover_;
  const AttentionPlan& plan_;
  const Biasing<Real> biasing_{plan_.node};
  const HiddenRuns hidden_{plan_.node.types[kBias].value_or(Element::Bool)};
  const bool may_skip_ = mover_.has_bias_in_rows() && biasing_.may_hide();
  Panel* const panels_ = mover_.template take<Panel>(most_panels());
  Real* const queries_ = mover_.take(most_panels() * round_up(plan_.depth, kLanes) * kPanel);
  const Block<Real> paired_keys_ =
      mover_.take_block(plan_.in_pairs ? plan_.key_block : 0, round_up(plan_.depth, kLanes) / 2);
  BiasTag* const bias_tags_ = mover_.template take<BiasTag>(plan_.bias_slots);
  Real* const biases_ =
      mover_.take(plan_.node.has(kBias) * plan_.bias_slots * round_up(plan_.key_block, kLanes) * kPanel);
  size_t panel_count_ = 0;
  Range block_ = {};
  bool are_queries_finite_ = true, skips_ = false;

 public:
  const Block<Real> keys = mover_.take_block(plan_.key_block, plan_.depth),
                    values = mover_.take_block(plan_.key_block, plan_.width);
};
