// Forward for a few queries, which is bound by memory. Keys and values are read once, where they lie, for all
// the heads that share them. Each query has a row of scores.

template <Element Type>
class FewQueries {
  using F = Format<Type>;
  using Stored = typename F::Stored;
  using enum Attention::Tensor;

 public:
  using Real = typename F::Real;

  explicit FewQueries(Mover<Real>& mover) : mover_(mover), plan_(mover.plan) {}

  void run(const AttentionItem& item) {
    const int64_t rows = plan_.query_count;
    take_queries();
    std::fill_n(outputs_.first, rows * outputs_.pitch, Real(0));
    std::fill_n(greatest_, rows, kHidden<Real>);
    std::fill_n(sums_, rows, V{});
    const bool is_causal = plan_.node.options.causal >= 0;
    const int64_t end = is_causal ? std::min(item.keys.end, plan_.queries[0].size) : item.keys.end;
    for (int64_t first = item.keys.begin;
         first < end && !(first % kKeysBetweenPolls == 0 && mover_.job.should_stop());
         first += kFewQueriesKeys) {
      const Range block = {first, std::min(first + kFewQueriesKeys, end)};
      if (plan_.node.has(kBias)) mover_.read_bias({0, rows}, block, mover_.staging);
      for (int64_t row = 0, count; row < rows; row += count)
        add_keys<kMostRows>(block, row, count = even_piece(rows - row, kMostRows));
    }
    Real sums[Mover<Real>::kPanel];
    for (int64_t row = 0; row < rows; ++row) {
      add_across<Arithmetic, 1, 1>(sums_ + row, sums + row);
      Real* const last = outputs_.row(row) + (plan_.width - 1) / kLanes * kLanes;
      const V moved_back = read<V>(last);
      write(outputs_.row(row) + plan_.width - kLanes, moved_back);
    }
    mover_.deliver({0, rows}, item.keys, outputs_, greatest_, sums);
  }

 private:
  using V = Vector<Real>;
  static constexpr int64_t kLanes = kWidth<Real>, kKeysBetweenPolls = 1 << 14;
  static constexpr int kSums = kGeometry.tile_vectors > 2 ? 16 : 8, kMostRows = 4;  // of a tile

  // A key's last vector moves back, and so does a query's. Both have zeros in the lanes that come twice.
  void take_queries() {
    mover_.read_rows(kQuery, {0, plan_.query_count}, queries_);
    const int64_t last = plan_.depth / kLanes * kLanes;
    for (int64_t row = 0; row < plan_.query_count && last < plan_.depth; ++row) {
      const V moved = read<V>(queries_.row(row) + plan_.depth - kLanes);
      write(queries_.row(row) + last,
            lane_positions<V, 1>() < Real(last + kLanes - plan_.depth) ? V{} : moved);
    }
  }

  const Stored* row_of(Attention::Tensor tensor, int64_t key) const {
    return reinterpret_cast<const Stored*>(mover_.origin(tensor)) + key * plan_.keys[0].stride[tensor];
  }
  static FE_INLINE void fetch(const Stored* row, int64_t length) {
    for (int64_t column = 0; column < length; column += kLineBytes / sizeof(Stored))
      prefetch_to_l2(row + column);
  }

  template <int Rows>
  void add_keys(Range block, int64_t first_row, int64_t rows) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return add_keys<Rows - 1>(block, first_row, rows);
    }
    alignas(kLineBytes) Real scores[Rows][kFewQueriesKeys];
    Real factors[Rows];
    multiply_keys<Rows>(block, first_row, scores);
    for (int row = 0; row < Rows; ++row) factors[row] = weigh(block, first_row + row, scores[row]);
    add_values<Rows, std::min<int>(kSums / std::bit_ceil(unsigned(Rows)), 8)>(block, first_row, 0, scores,
                                                                              factors);
  }

  // Meanwhile the first rows fetch the block's values.
  template <int Rows>
  void multiply_keys(Range block, int64_t first_row, Real (*scores)[kFewQueriesKeys]) const {
    constexpr int kRoom = std::bit_ceil(unsigned(Rows)), kKeys = std::min(kSums / kRoom, 8);
    const Stored *const keys = row_of(kKey, block.begin), *const values = row_of(kValue, block.begin);
    const int64_t depth = plan_.depth, key_pitch = plan_.keys[0].stride[kKey],
                  value_pitch = plan_.keys[0].stride[kValue];
    const Block<Real> queries = queries_.from(first_row);
    for (int64_t first = 0; first < block.size(); first += kKeys) {
      const Stored* strip[kKeys];  // past the end, the last key again
      FE_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        strip[key] = keys + std::min(first + key, block.size() - 1) * key_pitch;
        if (first_row == 0 && plan_.fetches) fetch(values + (first + key) * value_pitch, plan_.width);
      }
      V sums[kRoom * kKeys] = {};
      const auto add_terms = [&](int64_t next, const auto& load) FE_INLINE_LAMBDA {
        FE_UNROLL
        for (int key = 0; key < kKeys; ++key) {
          V terms = load(strip[key]);
          keep_in_register(terms);
          FE_UNROLL
          for (int row = 0; row < Rows; ++row)
            sums[row * kKeys + key] += terms * read<V>(queries.row(row) + next);
        }
      };
      int64_t next = 0;
      for (; next + kLanes <= depth; next += kLanes)
        add_terms(next, [&](const Stored* key) FE_INLINE_LAMBDA { return F::load(key + next); });
      const auto is_repeated = lane_positions<V, 1>() < Real(next + kLanes - depth);
      if (next < depth)
        add_terms(next, [&](const Stored* key)
                            FE_INLINE_LAMBDA { return is_repeated ? V{} : F::load(key + depth - kLanes); });
      Real dots[kRoom * kKeys];
      add_across<Arithmetic, 1, kRoom * kKeys>(sums, dots);
      FE_UNROLL
      for (int row = 0; row < Rows; ++row)
        std::memcpy(scores[row] + first, dots + row * kKeys, kKeys * sizeof(Real));
    }
  }

  // As Forward::weigh, for one query.
  Real weigh(Range block, int64_t row, Real* scores) const {
    const bool is_causal = plan_.node.options.causal >= 0, has_bias = plan_.node.has(kBias);
    const int64_t seen =
        is_causal ? std::min(row % plan_.queries[0].size + 1 - block.begin, block.size()) : block.size();
    std::fill(scores + block.size(), scores + round_up(block.size(), kLanes), Real(0));
    V most = repeat<V>(greatest_[row]);
    for (int64_t key = 0; key < block.size(); key += kLanes) {
      const V score =
          biasing_(read<V>(scores + key), has_bias ? read<V>(mover_.staging.row(row) + key) : V{});
      const V if_seen = lane_positions<V, 1>() < Real(seen - key) ? score : repeat<V>(kHidden<Real>);
      write(scores + key, if_seen);
      most = greater_of(most, if_seen);
    }
    Real greatest;
    add_across<Tropical<true>, 1, 1>(&most, &greatest);
    const Real shift = greatest == kHidden<Real> ? 0 : greatest;
    const V factor = weight_of(repeat<V>(std::exchange(greatest_[row], greatest) - shift), Real(1));
    V sum = {};
    for (int64_t key = 0; key < block.size(); key += kLanes) {
      const V weights = weight_of(read<V>(scores + key) - shift, Real(1));
      write(scores + key, weights);
      sum += weights;
    }
    sums_[row] = sums_[row] * factor + sum;
    return factor[0];
  }

  // A value's last vector moves back, but has an output of its own. The first tile fetches the next block's
  // keys.
  template <int Rows, int Vectors>
  void add_values(Range block, int64_t first_row, int64_t column, Real (*weights)[kFewQueriesKeys],
                  const Real* factors) const {
    const int64_t width = plan_.width, depth = plan_.depth, key_pitch = plan_.keys[0].stride[kKey],
                  value_pitch = plan_.keys[0].stride[kValue];
    for (; column + (Vectors - 1) * kLanes < width; column += Vectors * kLanes) {
      const int64_t last = std::min((Vectors - 1) * kLanes, width - kLanes - column);
      const Stored *value = row_of(kValue, block.begin) + column, *later = row_of(kKey, block.end);
      const bool fetches = plan_.fetches && column == 0 && first_row == 0 && block.end < plan_.key_count;
      TileSums<V, Rows, Vectors> sums = {};
      for (int64_t key = 0; key < block.size(); ++key, value += value_pitch, later += key_pitch) {
        if (fetches) fetch(later, depth);
        sums.add_term(
            [&](int v) FE_INLINE_LAMBDA { return F::load(value + (v == Vectors - 1 ? last : v * kLanes)); },
            [&](int row) FE_INLINE_LAMBDA { return weights[row][key]; },
            [](V a, V b, V sum) FE_INLINE_LAMBDA { return sum + a * b; });
      }
      FE_UNROLL
      for (int n = 0; n < Rows * Vectors; ++n) {
        Real* const to = outputs_.row(first_row + n / Vectors) + column + n % Vectors * kLanes;
        write(to, read<V>(to) * factors[n / Vectors] + sums.sum[n / Vectors][n % Vectors]);
      }
    }
    if constexpr (Vectors > 1) {
      if (column < width) add_values<Rows, Vectors / 2>(block, first_row, column, weights, factors);
    }
  }

  Mover<Real>& mover_;
  const AttentionPlan& plan_;
  const Biasing<Real> biasing_{plan_.node};
  const Block<Real> queries_ = mover_.take_block(plan_.query_count, plan_.depth),
                    outputs_ = mover_.take_block(plan_.query_count, plan_.width);
  Real* const greatest_ = mover_.take(plan_.query_count);
  V* const sums_ = mover_.template take<V>(plan_.query_count);
};
