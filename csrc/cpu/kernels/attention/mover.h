// Moves rows between the tensors of an attention and one thread's scratch memory.

template <class Real>
class Mover : public Carver<Real> {
  using V = Vector<Real>;
  using Tensor = Attention::Tensor;
  using enum Attention::Tensor;

 public:
  static constexpr int64_t kLanes = kWidth<Real>, kPanel = kGeometry.tile_vectors * kLanes;

  // The constructors of all the loops only take their scratch memory, so without any they just count it.
  Mover(const AttentionPlan& of_call, const AttentionJob& of_thread)
      : Carver<Real>(of_thread.scratch), plan(of_call), job(of_thread) {}

  void locate(int64_t matrix) {
    matrix_ = matrix;
    origins_ = {};
    for (const Attention::Axis& axis : plan.batch) {
      const int64_t index = matrix % axis.size;
      matrix /= axis.size;
      for (int tensor = 0; tensor < kTensors; ++tensor) origins_[tensor] += index * axis.stride[tensor];
    }
  }
  char* origin(Tensor tensor) const {
    return job.tensors[tensor].data + origins_[tensor] * bytes_of(*plan.node.types[tensor]);
  }
  // Of some queries' or keys' rows, until the next call.
  const int64_t* offsets(Tensor tensor, Range rows) const {
    const bool is_by_key =
        tensor == kKey || tensor == kValue || tensor == kKeyGradient || tensor == kValueGradient;
    list_offsets(is_by_key ? plan.keys : plan.queries, tensor, rows.begin, rows.size(), row_offsets_);
    return row_offsets_;
  }
  // Of some keys in the bias or its gradient, likewise.
  const int64_t* key_offsets(Tensor tensor, Range keys) const {
    list_offsets(plan.keys, tensor, keys.begin, keys.size(), key_offsets_);
    return key_offsets_;
  }
  bool has_bias_in_rows() const { return plan.keys.size() == 1 && plan.keys[0].stride[kBias] == 1; }

  // Zeros fill up each row's last vector.
  void read_rows(Tensor tensor, Range rows, Block<Real> to) const {
    read_any({*plan.node.types[tensor], origin(tensor), offsets(tensor, rows), columns_of(tensor),
              rows.size(), length_of(tensor)},
             to);
  }
  void read_bias(Range queries, Range keys, Block<Real> to) const {
    const Element type = *plan.node.types[kBias];
    read_any({type, origin(kBias) + (has_bias_in_rows() ? keys.begin * bytes_of(type) : 0),
              offsets(kBias, queries), has_bias_in_rows() ? nullptr : key_offsets(kBias, keys),
              queries.size(), keys.size()},
             to);
  }

  // Rows of queries become the columns of a panel, whose last vector zeros fill up.
  static void make_panel(Block<Real> rows, int64_t count, int64_t length, Real* panel) {
    for (int64_t row = count; row % kLanes != 0; ++row)
      std::fill_n(rows.row(row), round_up(length, kLanes), Real(0));
    transpose_block(rows, count, length, {panel, kPanel});
  }

  // Each row is multiplied by its factor first.
  void write_rows(Tensor tensor, Range rows, Block<Real> from, const Real* factors,
                  int64_t factor_step) const {
    const Rows to = {plan.node.type,     origin(tensor), offsets(tensor, rows),
                     columns_of(tensor), rows.size(),    length_of(tensor)};
    if (!is_finite(from, to.count, to.length)) *job.is_not_finite = true;
    if constexpr (std::is_same_v<Real, double>)
      write_as<Element::F64>(from, factors, factor_step, to);
    else if (to.type == Element::F16)
      write_as<Element::F16>(from, factors, factor_step, to);
    else if (to.type == Element::BF16)
      write_as<Element::BF16>(from, factors, factor_step, to);
    else
      write_as<Element::F32>(from, factors, factor_step, to);
  }

  // Takes at most a panel of weighted sums of values, with each one's greatest score and sum of weights.
  void deliver(Range queries, Range keys, Block<Real> outputs, const Real* greatest, const Real* sums) const {
    if (plan.key_parts == 1) return finish(queries, outputs, greatest, sums);
    for (int64_t row = 0; row < queries.size(); ++row) {
      Real* const to = partial(queries.begin + row, keys.begin / plan.key_part);
      std::fill(std::copy_n(outputs.row(row), plan.width, to), to + plan.partial_pitch(), Real(0));
      to[plan.width] = greatest[row];
      to[plan.width + 1] = sums[row];
    }
  }

  // torch's logarithm may meet our scores in backward, or ours torch's. Those differ in their last bits,
  // which the exponential magnifies. So beyond this, both passes are torch's. A mask that lowers a whole row
  // swallows those bits.
  void check_log(Real log) const {
    constexpr Real kMostLog = 0x1p-15 / std::numeric_limits<Real>::epsilon();
    if (!plan.node.has_log_in_parts && (plan.node.has(kBias) ? log : std::abs(log)) > kMostLog)
      *job.is_not_finite = true;
  }

  void merge(int64_t query) const {
    Real greatest = kHidden<Real>, sum = 0;
    for (int64_t part = 0; part < plan.key_parts; ++part)
      greatest = std::max(greatest, partial(query, part)[plan.width]);
    std::fill_n(staging.first, round_up(plan.width, kLanes), Real(0));
    for (int64_t part = 0; part < plan.key_parts; ++part) {
      const Real* const from = partial(query, part);
      const Real factor = from[plan.width] == greatest ? 1 : std::exp(from[plan.width] - greatest);
      for (int64_t column = 0; column < plan.width; ++column) staging.first[column] += factor * from[column];
      sum += factor * from[plan.width + 1];
    }
    finish({query, query + 1}, staging, &greatest, &sum);
  }

  const AttentionPlan& plan;
  const AttentionJob& job;

 private:
  struct Rows {
    Element type;
    char* origin;
    const int64_t *rows, *columns;  // offsets. The columns have none if they are adjacent.
    int64_t count, length;

    FE_INLINE int64_t column(int64_t index) const { return columns ? columns[index] : index; }
    // In the order that stays within a cache line for longer.
    template <class Visit>
    FE_INLINE void for_each(const Visit& visit) const {
      if (count > 1 && length > 1 && std::abs(rows[1] - rows[0]) < std::abs(column(1) - column(0))) {
        for (int64_t c = 0; c < length; ++c) {
          for (int64_t r = 0, start = column(c); r < count; ++r) visit(r, c, start + rows[r]);
        }
        return;
      }
      for (int64_t r = 0; r < count; ++r) {
        for (int64_t c = 0, start = rows[r]; c < length; ++c) visit(r, c, start + column(c));
      }
    }
  };

  int64_t length_of(Tensor tensor) const {
    return tensor == kQuery || tensor == kKey || tensor == kQueryGradient || tensor == kKeyGradient
               ? plan.depth
               : plan.width;
  }
  const int64_t* columns_of(Tensor tensor) const {
    return plan.columns[tensor].empty() ? nullptr : plan.columns[tensor].data();
  }
  Real* partial(int64_t query, int64_t part) const {
    return reinterpret_cast<Real*>(job.partials) +
           ((matrix_ * plan.key_parts + part) * plan.query_count + query) * plan.partial_pitch();
  }

  static void read_any(const Rows& from, Block<Real> to) {
    switch (from.type) {
      case Element::Bool: return read_as<Element::Bool>(from, to);
      case Element::F16: return read_as<Element::F16>(from, to);
      case Element::BF16: return read_as<Element::BF16>(from, to);
      case Element::F32: return read_as<Element::F32>(from, to);
      default: return read_as<Element::F64>(from, to);
    }
  }

  template <Element Type>
  static void read_as(const Rows from, const Block<Real> to) {
    using C = Converted<Type, Real>;
    const auto* const origin = reinterpret_cast<const typename C::Stored*>(from.origin);
    for (int64_t row = 0; row < from.count && from.length % kLanes != 0; ++row)
      write(to.row(row) + from.length / kLanes * kLanes, V{});
    if (from.columns || from.length < kLanes)
      return from.for_each([&](int64_t row, int64_t column, int64_t at)
                               FE_INLINE_LAMBDA { to.row(row)[column] = C::one(origin[at]); });
    for (int64_t row = 0; row < from.count; ++row) {
      const auto *const source = origin + from.rows[row],
                        *const later = origin + from.rows[std::min(row + kRowsAhead, from.count - 1)];
      for (int64_t next = 0; next < from.length; next += kLanes) {
        const int64_t column = std::min(next, from.length - kLanes);
        __builtin_prefetch(later + column);
        write(to.row(row) + column, C::vector(source + column));
      }
    }
  }

  template <Element Type>
  static void write_as(const Block<Real> from, const Real* factors, int64_t factor_step, const Rows to) {
    using F = Format<Type>;
    auto* const origin = reinterpret_cast<typename F::Stored*>(to.origin);
    if (to.columns || to.length < kLanes) {
      return to.for_each([&](int64_t row, int64_t column, int64_t at) FE_INLINE_LAMBDA {
        origin[at] = F::narrow(from.row(row)[column] * factors[row * factor_step]);
      });
    }
    for (int64_t row = 0; row < to.count; ++row) {
      auto* const target = origin + to.rows[row];
      const Real factor = factors[row * factor_step];
      for (int64_t next = 0; next < to.length; next += kLanes) {
        const int64_t column = std::min(next, to.length - kLanes);
        F::store(target + column, read<V>(from.row(row) + column) * factor);
      }
    }
  }

  void finish(Range queries, Block<Real> outputs, const Real* greatest, const Real* sums) const {
    const Real of_hidden_row = plan.node.options.hidden_rows_are_nan && plan.key_count > 0 ? NAN : 0;
    Real factors[kPanel];
    bool are_finite = true;
    for (int64_t row = 0; row < queries.size(); ++row) {
      factors[row] = sums[row] == 0 ? of_hidden_row : 1 / sums[row];
      are_finite &= factors[row] == factors[row];
    }
    if (!are_finite) *job.is_not_finite = true;
    write_rows(kOutput, queries, outputs, factors, 1);
    if (!plan.node.has(kLogSum)) return;
    const int64_t* const at = offsets(kLogSum, queries);
    for (int64_t row = 0; row < queries.size(); ++row) {
      Real* const to = reinterpret_cast<Real*>(origin(kLogSum)) + at[row];
      const Real most = sums[row] == 0 ? of_hidden_row : greatest[row],
                 rest = sums[row] == 0 ? 0 : std::log(sums[row]);
      to[0] = plan.node.has_log_in_parts ? most : most + rest;
      if (plan.node.has_log_in_parts) to[1] = rest;
      check_log(to[0]);
    }
  }

  static constexpr int64_t kRowsAhead = 8;
  int64_t matrix_ = 0;
  std::array<int64_t, kTensors> origins_ = {};
  int64_t* const row_offsets_ = this->template take<int64_t>(std::max(kPanel, plan.key_block));
  int64_t* const key_offsets_ = this->template take<int64_t>(plan.key_block);

 public:
  // For one panel's rows, on their way in or out.
  const Block<Real> staging =
      this->take_block(kPanel, std::max({plan.depth, plan.width, plan.node.has(kBias) ? plan.key_block : 0}));
};
