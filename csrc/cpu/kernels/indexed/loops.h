// The sums of an indexed step. For each chunk, the factors without the inner dimension are first multiplied
// into one weight for each entry. Then each run of entries is summed in registers.
#include "cpu/kernels/indexed/chunks.h"
#include "cpu/kernels/indexed/terms.h"

#include "cpu/kernels/indexed/by_vector.h"
#include "cpu/kernels/indexed/direct.h"
#include "cpu/kernels/indexed/gradients.h"

template <Element Type, class Ring>
class IndexedSums : IndexedTerms<Type, Ring> {
  using Terms = IndexedTerms<Type, Ring>;
  using Terms::multiply, Terms::first_lanes, Terms::start_of, Terms::kParts, Terms::kLanes, Terms::kZero;
  using typename Terms::E, typename Terms::Item, typename Terms::Real, typename Terms::V, typename Terms::One;
  static constexpr int64_t kEntriesAhead = 16, kVectorsAhead = 96;  // how early rows are fetched, at least
  static constexpr int64_t kWideRunsAtOnce = 8;

 public:
  static bool run(const IndexedJob& job) {
    const IndexedPlan& plan = job.plan;
    if (const std::optional<bool> is_valid = DirectSums<Type, Ring>::try_run(job)) return *is_valid;
    Chunks chunks(job);
    IndexedSums sums(plan, chunks);
    const int64_t turns = plan.turns();
    while (chunks.next()) {
      for (int64_t turn = 0; turn < turns && chunks.runs > 0; ++turn) {
        if (job.watch && ++sums.rounds_ % 256 == 0 && job.watch->should_stop()) return true;
        if (Terms::takes_heads_at(turn, plan)) {
          sums.add_heads(turn);
          turn += kHeadsAtOnce - 1;
          continue;
        }
        sums.aim(turn);
        sums.weigh(0);
        sums.add_runs();
      }
    }
    return chunks.is_valid;
  }

 private:
  struct Factor {
    const Item* start;
    Lookup lookup;

    FE_INLINE const Item* of(int64_t entry) const { return start + lookup[entry]; }
  };

  IndexedSums(const IndexedPlan& plan, const Chunks& chunks)
      : plan_(plan),
        step_(plan.step),
        chunks_(chunks),
        scalars_(plan.scalars.size()),
        vectors_(plan.vectors.size()) {}

  // At one index of the outer dimensions.
  void aim(int64_t turn) {
    const auto aimed = [&](int factor) {
      return Factor{start_of(step_.factors[factor], plan_, turn) + chunks_.lookup(factor).origin,
                    chunks_.lookup(factor)};
    };
    for (int i = 0; int factor : plan_.scalars) scalars_[i++] = aimed(factor);
    for (int i = 0; int factor : plan_.vectors) vectors_[i++] = aimed(factor);
    result_ = start_of(step_.result, plan_, turn) + chunks_.targets.origin;
    first_new_run_ = chunks_.first_new_run;
    for (int64_t rest = turn; int dim : plan_.outer) {
      if (rest % step_.dense_sizes[dim] > 0 && step_.result.along_dense[dim] == 0)
        first_new_run_ = chunks_.runs;
      rest /= step_.dense_sizes[dim];
    }
  }

  void weigh(int head) {
    const int64_t count = chunks_.count;
    Item* const products = products_[head];
    const Item* so_far = products;
    if (scalars_.empty()) {
      std::fill_n(products, count, Item{{Ring::kIsPlain ? 1 : 0}});
    } else if (const Factor first = scalars_[0];
               first.lookup.is_in_turn() && scalars_.size() + vectors_.size() > 1) {
      so_far = first.start;  // the stored values, as they lie
    } else if (first.lookup.stride == 0) {
      for (int64_t i = 0; i < count; i += kLanes) E::store(products + i, E::broadcast(first.start));
    } else {
      for (int64_t i = 0; i < count; ++i) products[i] = *first.of(i);
    }
    for (size_t next = 1; next < scalars_.size(); ++next, so_far = products) {
      const Factor factor = scalars_[next];
      int64_t i = 0;
      const auto multiply_by = [&](const auto& load) FE_INLINE_LAMBDA {
        for (; i + kLanes <= count; i += kLanes) {
          __builtin_prefetch(so_far + i + kChunk);
          E::store(products + i, multiply(E::load(so_far + i), load()));
        }
      };
      if (factor.lookup.stride == 0)
        multiply_by([&]() FE_INLINE_LAMBDA { return E::broadcast(factor.start); });
      else if (factor.lookup.is_in_turn())
        multiply_by([&]() FE_INLINE_LAMBDA { return E::load(factor.start + i); });
      else if (factor.lookup.stride == 1)
        multiply_by([&]() FE_INLINE_LAMBDA { return E::gather(factor.start, factor.lookup.places + i); });
      for (; i < count; ++i)
        write(products + i, multiply(E::load_one(so_far + i), E::load_one(factor.of(i))));
    }
    weights_[head] = so_far;
  }

  void add_heads(int64_t first_turn) {
    for (int head = kHeadsAtOnce - 1; head >= 0; --head) {
      aim(first_turn + head);
      weigh(head);
    }
    Terms::with_strip_of_heads(step_.dense_sizes[plan_.inner], [&]<int Vectors, bool IsNarrow>() {
      add_rows_of<Vectors, IsNarrow, true, true>(0, {0, chunks_.runs});
    });
  }

  void add_runs() {
    if (vectors_.empty()) return add_weights();
    const int64_t width = step_.dense_sizes[plan_.inner];
    if (step_.result.along_dense[plan_.inner] == 0) {
      vectors_.size() == 2 ? weigh_by_dots<true>(width) : weigh_by_dots<false>(width);
      return add_weights();
    }
    // Wide rows are read a few at a time, so that the processor can follow each from one strip to the next.
    const int64_t runs = chunks_.runs,
                  at_once = width > Terms::kMostVectors * kLanes ? kWideRunsAtOnce : runs;
    for (int64_t first = 0; first < runs; first += at_once) {
      const Range some = {first, std::min(first + at_once, runs)};
      Terms::for_each_strip(width, [&]<int Vectors, bool IsNarrow>(int64_t column) {
        vectors_.size() == 1 ? add_rows_of<Vectors, IsNarrow, true>(column, some)
                             : add_rows_of<Vectors, IsNarrow, false>(column, some);
      });
    }
  }

  static FE_INLINE void store_total(Item* to, V sum, bool is_new) {
    Real total[kParts];
    add_across<Ring, kParts, 1>(&sum, total);
    write(to, is_new ? read<One>(total) : Ring::add(E::load_one(to), read<One>(total)));
  }

  // Most runs are shorter than a vector, and then take no branch that depends on their length.
  void add_weights() const {
    const int64_t *const ends = chunks_.ends(), runs = chunks_.runs, first_new = first_new_run_;
    const Lookup targets = chunks_.targets;
    Item* const result = result_;
    if (runs == chunks_.count && plan_.way != IndexedPlan::ByRows) {
      const Item* const products = products_[0];
      int64_t run = 0;
      _Pragma("GCC unroll 4") for (const int64_t old = std::min(first_new, runs); run < old; ++run) {
        Item* const to = result + targets[run];
        write(to, Ring::add(E::load_one(to), E::load_one(products + run)));
      }
      if (targets.is_in_turn()) return void(std::copy(products + run, products + runs, result + run));
      for (; run < runs; ++run) result[targets[run]] = products[run];
      return;
    }
    for (int64_t run = 0, entry = 0; run < runs; entry = ends[run++]) {
      V sum = repeat<V>(kZero);
      for (; entry + kLanes < ends[run]; entry += kLanes) sum = Ring::add(sum, E::load(products_[0] + entry));
      sum = Ring::add(sum, first_lanes(E::load(products_[0] + entry), ends[run] - entry));
      store_total(result + targets[run], sum, run >= first_new);
    }
  }

  // Some entries at once, which share the shuffles that add up their lanes.
  template <bool IsPair>
  void weigh_by_dots(int64_t width) {
    constexpr int kAtOnce = std::min(kLanes, 4);
    const int64_t whole = width / kLanes * kLanes, count = chunks_.count,
                  factor_count = IsPair ? 2 : vectors_.size();
    const int64_t ahead = plan_.fetches_ahead ? kEntriesAhead : 0;
    const FirstWords rest((width - whole) * sizeof(Item) / 4);
    const Factor *const factors = vectors_.data(), first = factors[0], last = vectors_.back();
    for (int64_t start = 0; start < count; start += kAtOnce) {
      V dots[kAtOnce];
      FE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t entry = std::min(start + i, count - 1);
        const Item *const left = first.of(entry), *const right = last.of(entry),
                          *const later = last.of(std::min(entry + ahead, count - 1));
        const auto term = [&](int64_t column, const auto& load) FE_INLINE_LAMBDA {
          V product = load(left + column);
          for (int64_t f = 1; f < factor_count - 1; ++f)
            product = multiply(product, load(factors[f].of(entry) + column));
          return factor_count > 1 ? multiply(product, load(right + column)) : product;
        };
        const auto load_rest = [&](const Item* from) FE_INLINE_LAMBDA { return rest.read<V>(from); };
        const auto load = [](const Item* from) FE_INLINE_LAMBDA { return E::load(from); };
        V dot = whole < width ? first_lanes(term(whole, load_rest), width - whole) : repeat<V>(kZero);
        for (int64_t column = 0; column < whole; column += kLanes) {
          if (ahead) __builtin_prefetch(later + column);
          dot = Ring::add(dot, term(column, load));
        }
        dots[i] = dot;
      }
      Real totals[kAtOnce * kParts];
      add_across<Ring, kParts, kAtOnce>(dots, totals);
      FE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (start + i < count)
          write(products_[0] + start + i,
                multiply(E::load_one(weights_[0] + start + i), read<One>(totals + i * kParts)));
      }
    }
  }

  template <int Vectors, bool IsNarrow, bool IsSingle, bool IsAcrossHeads = false>
  __attribute__((noinline)) void add_rows_of(int64_t column, const Range some_runs) const {
    // An addition waits for the one before it, so the entries of a narrow run take turns in two sums.
    constexpr int kSums = Vectors <= 2 && IsSingle ? 2 : 1;
    constexpr int64_t kAhead = std::max<int64_t>(kEntriesAhead, kVectorsAhead / Vectors);
    const int64_t *const ends = chunks_.ends(), runs = chunks_.runs, count = chunks_.count,
                         first_new = first_new_run_;
    const typename Terms::template Strip<Vectors, IsNarrow, IsAcrossHeads> strip(
        step_.factors[plan_.vectors[0]], plan_),
        of_result(step_.result, plan_);
    // The first factor and the last stay in registers. There are seldom any between them.
    const Factor first = {vectors_[0].start + column, vectors_[0].lookup},
                 last = {vectors_.back().start + column, vectors_.back().lookup};
    const Factor *const between = vectors_.data() + 1, *const end = &vectors_.back();
    const auto weights = weights_;
    const bool fetches = plan_.fetches_ahead;
    const auto add_entry = [&](V* sum, int64_t entry) FE_INLINE_LAMBDA {
      V term[Vectors];
      const auto multiply_by = [&](const Item* row) FE_INLINE_LAMBDA {
        FE_UNROLL
        for (int v = 0; v < Vectors; ++v) term[v] = multiply(term[v], strip.load(row, v));
      };
      FE_UNROLL
      for (int v = 0; v < Vectors; ++v) term[v] = strip.load(first.of(entry), v);
      if (fetches) strip.prefetch(first.of(std::min(entry + kAhead, count - 1)));
      if constexpr (!IsSingle) {
        for (const Factor* other = between; __builtin_expect(other < end, false); ++other)
          multiply_by(other->of(entry) + column);
        multiply_by(last.of(entry));
      }
      FE_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sum[v] = Ring::add(sum[v], multiply(E::broadcast(weights[strip.head_of(v)] + entry), term[v]));
    };

    const Lookup targets = chunks_.targets;
    Item* const result = result_ + column;
    for (int64_t run = some_runs.begin, entry = run > 0 ? ends[run - 1] : 0; run < some_runs.end; ++run) {
      V sums[kSums][Vectors];
      FE_UNROLL
      for (int n = 0; n < kSums * Vectors; ++n) sums[n / Vectors][n % Vectors] = repeat<V>(kZero);
      const int64_t end_of_run = ends[run];
      for (; entry + kSums <= end_of_run; entry += kSums) {
        FE_UNROLL
        for (int turn = 0; turn < kSums; ++turn) add_entry(sums[turn], entry + turn);
      }
      if (kSums > 1 && entry < end_of_run) add_entry(sums[0], entry++);
      Item* const to = result + targets[run];
      // All is read first, since a load would wait for a narrow store beside it.
      V* const sum = sums[0];
      FE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (kSums > 1) sum[v] = Ring::add(sum[v], sums[kSums - 1][v]);
        if (run < first_new) sum[v] = Ring::add(sum[v], of_result.load(to, v));
      }
      FE_UNROLL
      for (int v = 0; v < Vectors; ++v) of_result.store(to, v, sum[v]);
      if (run + kAhead < runs) of_result.template prefetch<true>(result + targets[run + kAhead]);
    }
  }

  const IndexedPlan& plan_;
  const IndexedStep& step_;
  const Chunks& chunks_;
  std::vector<Factor> scalars_, vectors_;
  Item* result_ = nullptr;
  int64_t first_new_run_ = 0, rounds_ = 0;
  std::array<const Item*, kHeadsAtOnce> weights_ = {};
  Item products_[kHeadsAtOnce][kChunkRoom];
};

bool run_indexed_sums(const IndexedJob& job) {
  const auto in_ring = [&]<class Ring>(Ring) {
    return job.plan.step.type == Element::F32 ? IndexedSums<Element::F32, Ring>::run(job)
                                              : IndexedSums<Element::F64, Ring>::run(job);
  };
  const Element type = job.plan.step.type;
  switch (job.plan.step.semiring) {
    case Semiring::Log: return in_ring(LogSpace());
    case Semiring::MaxPlus:
      return type == Element::I64 ? IndexedSums<Element::I64, WholeTropical<true>>::run(job)
                                  : in_ring(Tropical<true>());
    case Semiring::MinPlus:
      return type == Element::I64 ? IndexedSums<Element::I64, WholeTropical<false>>::run(job)
                                  : in_ring(Tropical<false>());
    case Semiring::Plain: break;
  }
  switch (type) {
    case Element::I32: return IndexedSums<Element::I32, Arithmetic>::run(job);
    case Element::I64: return IndexedSums<Element::I64, Arithmetic>::run(job);
    case Element::C64: return IndexedSums<Element::C64, Arithmetic>::run(job);
    case Element::C128: return IndexedSums<Element::C128, Arithmetic>::run(job);
    default: return in_ring(Arithmetic());
  }
}
