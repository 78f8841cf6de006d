// All the gradients of an indexed step, in one sweep. For the vectors a and b, the cotangent c and a scalar s
// of one entry:
//
//     a's gradient += s * b * c
//     b's gradient += s * a * c
//     s's gradient += sum(a * b * c)
//
// A batch of entries goes through all turns of the outer dimensions while its rows are in L1.

template <Element Type>
class GradientSums {
  using E = Elements<Type>;
  using Real = typename E::Real;
  using V = typename E::V;
  static constexpr int kLanes = E::kLanes, kBatch = 16;

 public:
  static bool run(const IndexedJob& job, int gradients) {
    Chunks chunks(job);
    GradientSums sums(job.plan, gradients);
    const int64_t turns = job.plan.turns();
    while (chunks.next() && !(job.watch && job.watch->should_stop())) {
      for (int64_t first = 0; first < chunks.count; first += kBatch) {
        sums.locate(chunks, first);
        for (int64_t turn = 0; turn < turns; ++turn, sums.move_on()) sums.add_turn();
      }
    }
    return chunks.is_valid;
  }

 private:
  struct Tensor {
    int factor;  // in the step
    Real* rows[kBatch] = {};
    int64_t offset = 0;          // of this turn
    bool is_on_entries = false;  // then a gradient is stored in its first turn, and need not be cleared
    int64_t turns_summed = 0;    // the indices of the outer dimensions that it lacks, added up

    FE_INLINE bool is_new() const { return is_on_entries && turns_summed == 0; }
  };
  // Those with gradients come first.
  struct Factors {
    std::vector<Tensor*> values, gradients;
  };

  GradientSums(const IndexedPlan& plan, int gradients)
      : plan_(plan), step_(plan.step), index_(step_.dense_sizes.size()) {
    const int count = step_.factors.size(), first_gradient = count - gradients;
    tensors_.reserve(count);
    for (int factor = 0; factor < count; ++factor) {
      Tensor& tensor = tensors_.emplace_back(Tensor{factor});
      tensor.is_on_entries = lies_on_entries(step_.factors[factor]);
      Factors& kind = ranges::count(plan.vectors, factor) ? vectors_ : scalars_;
      (factor < first_gradient ? kind.values : kind.gradients).push_back(&tensor);
    }
  }

  void locate(const Chunks& chunks, int64_t first) {
    count_ = std::min<int64_t>(kBatch, chunks.count - first);
    for (Tensor& tensor : tensors_) {
      const Lookup lookup = chunks.lookup(tensor.factor);
      Real* const start = reinterpret_cast<Real*>(step_.factors[tensor.factor].data) + lookup.origin;
      for (int i = 0, count = count_; i < count; ++i) tensor.rows[i] = start + lookup[first + i];
    }
  }

  // After the last turn comes the first.
  void move_on() {
    for (const int dim : plan_.outer) {
      const bool wraps = index_[dim] + 1 == step_.dense_sizes[dim];
      const int64_t steps = wraps ? -index_[dim] : 1;
      index_[dim] += steps;
      for (Tensor& tensor : tensors_) {
        const int64_t stride = step_.factors[tensor.factor].along_dense[dim];
        tensor.offset += steps * stride;
        tensor.turns_summed += stride == 0 ? steps : 0;
      }
      if (!wraps) return;
    }
  }

  void add_turn() {
    Real weights[kBatch];
    std::fill_n(weights, kBatch, 1);
    multiply_by_scalars(weights, nullptr);
    V dots[kBatch];
    add_vectors<2, 0>(weights, dots);
    if (scalars_.gradients.empty()) return;
    std::fill(dots + count_, dots + kBatch, V{});
    Real totals[kBatch];
    FE_UNROLL
    for (int i = 0; i < kBatch; i += kLanes) add_across<Arithmetic, 1, kLanes>(dots + i, totals + i);
    for (size_t n = 0; const Tensor* gradient : scalars_.gradients) {
      Real terms[kBatch];
      std::copy_n(totals, kBatch, terms);
      multiply_by_scalars(terms, scalars_.values[n++]);
      const bool is_new = gradient->is_new();
      for (int64_t i = 0, count = count_, offset = gradient->offset; i < count; ++i)
        gradient->rows[i][offset] = (is_new ? 0 : gradient->rows[i][offset]) + terms[i];
    }
  }

  FE_INLINE void multiply_by_scalars(Real* numbers, const Tensor* but) const {
    for (const Tensor* scalar : scalars_.values) {
      if (scalar == but) continue;
      for (int64_t i = 0, count = count_, offset = scalar->offset; i < count; ++i)
        numbers[i] *= scalar->rows[i][offset];
    }
  }

  // Counts up to the numbers of vectors and of their gradients.
  template <int Count, int Gradients>
  FE_INLINE void add_vectors(const Real* weights, V* dots) const {
    if constexpr (Count < kMostVectorFactors && Gradients == 0) {
      if (vectors_.values.size() > Count) return add_vectors<Count + 1, 0>(weights, dots);
    }
    if constexpr (Gradients < Count) {
      if (vectors_.gradients.size() > Gradients) return add_vectors<Count, Gradients + 1>(weights, dots);
    }
    add_rows<Count, Gradients>(weights, dots);
  }

  template <int Count, int Gradients>
  __attribute__((noinline)) void add_rows(const Real* weights, V* dots) const {
    const int64_t width = step_.dense_sizes[plan_.inner], whole = width / kLanes * kLanes;
    const FirstWords rest((width - whole) * sizeof(Real) / 4);
    const bool needs_dots = !scalars_.gradients.empty();
    std::array<const Tensor*, Count + Gradients> tensors;
    std::array<int64_t, Count + Gradients> offsets;
    std::array<bool, Count + Gradients> is_new;
    FE_UNROLL
    for (int n = 0; n < Count + Gradients; ++n) {
      tensors[n] = n < Count ? vectors_.values[n] : vectors_.gradients[n - Count];
      offsets[n] = tensors[n]->offset;
      is_new[n] = tensors[n]->is_new();
    }
    for (int i = 0, count = count_; i < count; ++i) {
      std::array<Real*, Count + Gradients> rows;
      FE_UNROLL
      for (int n = 0; n < Count + Gradients; ++n) rows[n] = tensors[n]->rows[i] + offsets[n];
      const V weight = repeat<V>(weights[i]);
      V dot = {};
      const auto add_column = [&]<bool IsNarrow>(int64_t column) FE_INLINE_LAMBDA {
        const auto load = [&](int n) FE_INLINE_LAMBDA {
          return IsNarrow ? rest.read<V>(rows[n] + column) : read<V>(rows[n] + column);
        };
        V values[Count], sums[Count];
        FE_UNROLL
        for (int n = 0; n < Count; ++n) values[n] = load(n);
        FE_UNROLL
        for (int n = 0; n < Gradients; ++n) {
          sums[n] = is_new[Count + n] ? V{} : load(Count + n);
          sums[n] += weight * product_without<Count>(values, n);
        }
        if (needs_dots) dot += values[0] * product_without<Count>(values, 0);
        FE_UNROLL
        for (int n = 0; n < Gradients; ++n)
          IsNarrow ? rest.write(rows[Count + n] + column, sums[n]) : write(rows[Count + n] + column, sums[n]);
      };
      for (int64_t column = 0; column < whole; column += kLanes)
        add_column.template operator()<false>(column);
      if (whole < width) add_column.template operator()<true>(whole);
      dots[i] = dot;
    }
  }

  template <int Count>
  static FE_INLINE V product_without(const V* values, int but) {
    const int last = but == Count - 1 ? Count - 2 : Count - 1;
    V product = values[last];
    FE_UNROLL
    for (int n = last - 1; n >= 0; --n) product = n == but ? product : product * values[n];
    return product;
  }

  const IndexedPlan& plan_;
  const IndexedStep& step_;
  std::vector<Tensor> tensors_;
  Factors vectors_, scalars_;
  Sizes index_;    // along the dense dimensions
  int count_ = 0;  // of the entries in the batch
};

bool run_gradient_sums(const IndexedJob& job, int gradients) {
  return job.plan.step.type == Element::F32 ? GradientSums<Element::F32>::run(job, gradients)
                                            : GradientSums<Element::F64>::run(job, gradients);
}
