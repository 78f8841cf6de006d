// The inner loops of the streaming kernels: one piece of the sum, for every cell of one block.

// A sum of products. A complex one keeps a * re(b) and a * im(b) apart, so that conjugation
// costs nothing until the end.
template <class Ring, class V, int Parts, bool Unary>
struct Sum {
  V total, imaginary;

  FE_INLINE void start(V zero) { total = imaginary = zero; }
  FE_INLINE void add(V a, V b) {
    if constexpr (Unary) {
      total = Ring::add(total, a);
    } else if constexpr (Parts == 2) {
      total += a * shuffle<Blocks<1, 0>>(b, b);
      imaginary += a * shuffle<Blocks<1, 1>>(b, b);
    } else {
      total = Ring::multiply_add(a, b, total);
    }
  }
  // A part that is negated is added to the sum's start again, so that a zero gets the sign that it would have
  // had from a conjugated operand.
  template <class Piece>
  FE_INLINE V finish([[maybe_unused]] const Piece& piece) const {
    if constexpr (Parts == 2) {
      // Signs, and not branches, which a loop without a sum would take for every vector.
      const auto [left, right] = piece.conjugated;
      const V value = total * signs_of_parts<V>(false, left) + piece.zero;
      if constexpr (Unary) return value;
      return value + shuffle<SwappedPairs>(imaginary, imaginary) * signs_of_parts<V>(left == right, right);
    }
    return total;
  }
};

template <class V, bool Unary>
struct Sum<LogSpace, V, 1, Unary> {
  RunningLog<V> total;

  FE_INLINE void start(V zero) { total.start(zero); }
  FE_INLINE void add(V a, V b) { total.add(Unary ? a : a + b); }
  template <class Piece>
  FE_INLINE V finish(const Piece&) const {
    return RunningLog<V>::total(total.most, total.sum);
  }
};

template <Element Type, class Ring>
struct StreamLoops {
  // A step in log space always has a sum, and one sum's exponentials keep the processor busy.
  static constexpr bool kIsLog = std::is_same_v<Ring, LogSpace>;
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;
  using V = typename E::V;
  static constexpr int kParts = E::kParts, kLanes = E::kLanes;
  static constexpr int kVectorsPerLine = kLanes * sizeof(Item) >= kLineBytes ? 1 : 2;  // or more

  struct Piece {
    const StreamPlan& plan;
    std::span<const StreamPlan::Cell> cells;  // fewer than the plan's only for windows that are not in laps
    std::array<bool, 2> conjugated;
    Real zero;  // -0 for a plain product, since that alone leaves every addend's sign as it is
    const Item* left;
    const Item* right;
    int64_t terms, run;
    Real* sums;                    // receives the cells' sums
    bool adds;                     // to what it holds
    Item* direct;                  // Lanes: if set, the block of the result, which receives them instead
    std::array<int64_t, 2> ahead;  // if not 0, how far on to prefetch
  };
  using Function = void (*)(const Piece&);

  template <class T>
  static FE_INLINE void deposit(Real* to, T value, bool adds) {
    write(to, adds ? Ring::add(read<T>(to), value) : value);
  }

  // Where the lanes of a vector lie in one operand.
  template <Access How>
  struct Lanes {
    Lanes() = default;
    FE_INLINE Lanes(const StreamPlan& plan, Side side, int64_t table) {
      if constexpr (How == Access::Scattered) offsets = plan.lane_offsets[side].data() + table;
      if constexpr (is_window(How))
        words = read<Vector<int32_t>>(plan.window_words[side].data() + table * (sizeof(Item) / 4));
      if constexpr (How == Access::WideWindow) is_widest = plan.window_vectors[side] == kWidestWindow;
    }

    FE_INLINE V fetch(const Item* from) const {
      if constexpr (How == Access::Contiguous) {
        return E::load(from);
      } else if constexpr (How == Access::Window) {
        return permute_words(E::load(from), words);
      } else if constexpr (How == Access::WideWindow) {
        const auto pick = [&](const Item* at) FE_INLINE_LAMBDA {
          return permute_words(E::load(at), E::load(at + kLanes), words);
        };
        if (!is_widest) return bits<V>(pick(from));
        return bits<V>(words < 2 * kWidth<int32_t> ? pick(from) : pick(from + 2 * kLanes));
      } else if constexpr (How == Access::Scattered) {
        const int64_t* table = offsets;
        asm volatile("" : "+r"(table));  // or GCC lists every lane's address on the stack first
        return E::gather(from, table);
      } else if constexpr (How == Access::Broadcast) {
        return E::broadcast(from);
      } else {
        return V{};
      }
    }

    const int64_t* offsets = nullptr;
    Vector<int32_t> words = {};
    bool is_widest = false;
  };

  template <Access Right>
  static FE_INLINE void store_product(const Piece& piece, Item* to, V a, V b) {
    Sum<Ring, V, kParts, Right == Access::Absent> product;
    product.start(repeat<V>(piece.zero));
    product.add(a, b);
    E::store(to, product.finish(piece));
  }

  // Without a sum, finding the addresses is most of the work, so these loops do little else.
  template <Access Right>
  static void rows(const Piece& given) {
    const Piece piece = given;
    for (const auto& cell : piece.plan.cells) {
      const Item *left = piece.left + cell.offset[kLeft], *right = piece.right + cell.offset[kRight];
      Item* result = piece.direct + cell.offset[kResult];
      const V first = Lanes<Right>().fetch(right);
      const auto multiply = [&](int64_t at) FE_INLINE_LAMBDA {
        store_product<Right>(piece, result + at, E::load(left + at),
                             Right == Access::Contiguous ? E::load(right + at) : first);
      };
      int64_t at = 0;
      for (; at + 2 * kLanes <= piece.run; at += 2 * kLanes) {
        multiply(at);
        multiply(at + kLanes);
      }
      if (at + kLanes < piece.run) multiply(at);
      if (at < piece.run) multiply(piece.run - kLanes);
    }
  }

  // One operand's vectors for one cell, whose table stays in a register.
  template <Access How>
  struct Reader : Lanes<How> {
    Reader() = default;
    FE_INLINE Reader(const Piece& piece, const StreamPlan::Cell& cell, Side side)
        : Lanes<How>(piece.plan, side, cell.table),
          from((side == kLeft ? piece.left : piece.right) + cell.offset[side]) {}
    FE_INLINE V get(int64_t offset = 0) const { return this->fetch(from + offset); }

    const Item* from = nullptr;
  };

  template <Access How>
  static FE_INLINE void prefetch(const Reader<How>* readers, int64_t offset) {
    constexpr int kEvery = How == Access::Scattered ? 1 : kVectorsPerLine;
    FE_UNROLL
    for (int i = 0; i < kCellsAtOnce; i += kEvery) prefetch_to_l2(readers[i].from + offset);
  }

  template <Access Left, Access Right>
  static void products(const Piece piece) {
    for (const auto& cell : piece.cells) {
      store_product<Right>(piece, piece.direct + cell.offset[kResult], Reader<Left>(piece, cell, kLeft).get(),
                           Reader<Right>(piece, cell, kRight).get());
    }
  }

  // An outer product whose inner axis is short. One load of the left operand is permuted into all the vectors
  // of a lap, which writes the result in order. That is a tenth faster than going cell by cell.
  template <Access Right>
  static void lap_with_one_window(const Piece piece) {
    const auto [count, step, back, cells_per_window] = piece.plan.laps;
    const auto& cells = piece.plan.cells;
    Vector<int32_t> words[kLongestPeriod];
    for (int64_t i = 0; i < cells_per_window; ++i) {
      words[i] = Reader<Access::Window>(piece, cells[i], kLeft).words +
                 int32_t(cells[i].offset[kLeft] * (sizeof(Item) / 4));
    }
    for (auto *row = cells.data(), *end = row + cells.size(); row < end; row += cells_per_window) {
      V rights[kLongestPeriod];
      for (int64_t i = 0; i < cells_per_window; ++i) rights[i] = Reader<Right>(piece, row[i], kRight).get();
      const Item* left = piece.left + row->offset[kLeft];
      Item* result = piece.direct + row->offset[kResult];
      for (int64_t rest = count + (back[kResult] != 0); rest > 0; --rest, left += step[kLeft]) {
        if (rest == 1) {
          left -= back[kLeft];
          result -= back[kResult];
        }
        const V window = E::load(left);
        for (int64_t i = 0; i < cells_per_window; ++i, result += kLanes)
          store_product<Right>(piece, result, permute_words(window, words[i]), rights[i]);
      }
    }
  }

  // A step without a sum, along a row of several laps. Each cell keeps its table in a register, and
  // moves from lap to lap.
  template <Access Left, Access Right>
  static void in_laps(const Piece piece) {
    const auto [count, step, back, cells_per_window] = piece.plan.laps;
    if constexpr (Left == Access::Window && has_table(Right)) {
      if (cells_per_window > 0) return lap_with_one_window<Right>(piece);
    }
    constexpr size_t kStoreAheadBytes = 6 << 10;  // a little better than 2 KiB (Zen 5)
    const bool prefetches_result = piece.plan.prefetch_result;
    for (const auto& cell : piece.plan.cells) {
      Reader<Left> left(piece, cell, kLeft);
      Reader<Right> right(piece, cell, kRight);
      Item* result = piece.direct + cell.offset[kResult];
      const auto multiply_all = [&](const auto& next_right) FE_INLINE_LAMBDA {
        for (int64_t rest = count; rest > 0; --rest, left.from += step[kLeft], result += step[kResult])
          store_product<Right>(piece, result, left.get(), next_right());
      };
      if (has_table(Right) && step[kRight] == 0) {
        // The right operand is the same in every lap, so the stores are all that memory waits for.
        multiply_all([&, same = right.get()]() FE_INLINE_LAMBDA {
          if (prefetches_result) prefetch_to_write(result + kStoreAheadBytes / sizeof(Item));
          return same;
        });
      } else {
        multiply_all([&]() FE_INLINE_LAMBDA {
          if (Left == Access::Contiguous) prefetch_to_l2(left.from + piece.ahead[kLeft]);
          const V next = right.get();
          right.from += step[kRight];
          return next;
        });
      }
      if (back[kResult] == 0) continue;  // or a last, partial lap moves back to fit
      left.from -= back[kLeft];
      right.from -= back[kRight];
      store_product<Right>(piece, result - back[kResult], left.get(), right.get());
    }
  }

  // Finished sums go straight to the result, or else on to the cascade, which moves `sums` past them.
  template <class Sums, class OffsetOf>
  static FE_INLINE void deliver(const Piece& piece, const Sums& sum, Real*& sums, const OffsetOf& offset_of) {
    if (piece.direct) {
      FE_UNROLL
      for (int i = 0; i < kCellsAtOnce; ++i) E::store(piece.direct + offset_of(i), sum[i].finish(piece));
    } else {
      FE_UNROLL
      for (int i = 0; i < kCellsAtOnce; ++i, sums += kWidth<Real>)
        deposit(sums, sum[i].finish(piece), piece.adds);
    }
  }

  // The general loop, with a few cells at a time and any access to either operand.
  template <Access Left, Access Right>
  static void lanes(const Piece& given) {
    if constexpr (!kIsLog && (has_table(Left) || has_table(Right))) {
      if (given.plan.addressing == Addressing::InLaps) return in_laps<Left, Right>(given);
    }
    if constexpr (!kIsLog) {
      if (given.direct && given.terms == 1) return products<Left, Right>(given);
    }
    const Piece piece = given;  // a copy that the stores below cannot alias
    const auto *terms = piece.plan.terms.data(), *const last_term = terms + piece.terms;
    const bool prefetches = piece.ahead[kLeft] || piece.ahead[kRight];
    Real* sums = piece.sums;
    for (auto *cell = piece.cells.data(), *end = cell + piece.cells.size(); cell < end;
         cell += kCellsAtOnce) {
      Sum<Ring, V, kParts, Right == Access::Absent> sum[kCellsAtOnce];
      Reader<Left> left[kCellsAtOnce];
      Reader<Right> right[kCellsAtOnce];
      FE_UNROLL
      for (int i = 0; i < kCellsAtOnce; ++i) {
        sum[i].start(repeat<V>(piece.zero));
        left[i] = {piece, cell[i], kLeft};
        right[i] = {piece, cell[i], kRight};
      }
      const auto* term = terms;
      do {
        const auto [in_left, in_right] = *term;
        if (prefetches) [[unlikely]] {
          if (Left < Access::Broadcast && piece.ahead[kLeft]) prefetch(left, in_left + piece.ahead[kLeft]);
          if (Right < Access::Broadcast && piece.ahead[kRight])
            prefetch(right, in_right + piece.ahead[kRight]);
        }
        FE_UNROLL
        for (int i = 0; i < kCellsAtOnce; ++i) sum[i].add(left[i].get(in_left), right[i].get(in_right));
      } while (++term < last_term);
      deliver(piece, sum, sums, [&](int i) { return cell[i].offset[kResult]; });
    }
  }

  // The same for a contiguous left operand and adjacent vectors, which share their addresses and a broadcast.
  template <Access Right>
  static void adjacent(const Piece& given) {
    const Piece piece = given;
    const auto* terms = piece.plan.terms.data();
    Real* sums = piece.sums;
    for (auto *cell = piece.plan.cells.data(), *end = cell + piece.plan.cells.size(); cell < end;
         cell += kCellsAtOnce) {
      Sum<Ring, V, kParts, Right == Access::Absent> sum[kCellsAtOnce];
      FE_UNROLL
      for (int i = 0; i < kCellsAtOnce; ++i) sum[i].start(repeat<V>(piece.zero));
      const Item *lefts = piece.left + cell->offset[kLeft], *rights = piece.right + cell->offset[kRight];
      int64_t t = 0;
      do {
        const Item *left = lefts + terms[t][kLeft], *right = rights + terms[t][kRight];
        if (piece.ahead[kLeft]) prefetch_adjacent(left + piece.ahead[kLeft]);
        if (Right == Access::Contiguous && piece.ahead[kRight])
          prefetch_adjacent(right + piece.ahead[kRight]);
        FE_UNROLL
        for (int i = 0; i < kCellsAtOnce; ++i) {
          sum[i].add(E::load(left + i * kLanes),
                     Lanes<Right>().fetch(right + (Right == Access::Contiguous ? i * kLanes : 0)));
        }
      } while (++t < piece.terms);
      deliver(piece, sum, sums, [at = cell->offset[kResult]](int i) { return at + i * kLanes; });
    }
  }

  static FE_INLINE void prefetch_adjacent(const Item* from) {
    FE_UNROLL
    for (size_t at = 0; at < kCellsAtOnce * kLanes; at += kLineBytes / sizeof(Item))
      prefetch_to_l2(from + at);
  }

  // Cells outputs at a time, each in several independent sums.
  template <bool Unary, int Cells>
  static void dot(const Piece& given) {
    constexpr int kWays = kIsLog ? 1 : Cells == 1 ? 4 : kParts == 2 ? 1 : 2;
    const Piece piece = given;
    const StreamPlan& plan = piece.plan;
    const int64_t whole = piece.run / kLanes * kLanes;
    // The last vector of a run moves back, and these lanes of it are new.
    const V zero = repeat<V>(Ring::template kZero<Real>);
    const auto fresh = lane_positions<V, kParts>() >= repeat<V>(Real(whole + kLanes - piece.run));

    Real* sums = piece.sums;
    for (auto *cell = plan.cells.data(), *end = cell + plan.cells.size(); cell < end; cell += Cells) {
      Sum<Ring, V, kParts, Unary> sum[Cells][kWays];
      FE_UNROLL
      for (int n = 0; n < Cells * kWays; ++n) sum[n / kWays][n % kWays].start(zero);
      for (int64_t t = 0; t < piece.terms; ++t) {
        const Item *left[Cells], *right[Cells];
        FE_UNROLL
        for (int i = 0; i < Cells; ++i) {
          left[i] = piece.left + cell[i].offset[kLeft] + plan.terms[t][kLeft];
          right[i] = Unary ? left[i] : piece.right + cell[i].offset[kRight] + plan.terms[t][kRight];
        }
        int64_t at = 0;
        for (; at + kWays * kLanes <= whole; at += kWays * kLanes) {
          FE_UNROLL
          for (int side = kLeft; side <= kRight; ++side) {
            if (!piece.ahead[side]) continue;
            const Item* const* runs = side == kLeft ? left : right;
            FE_UNROLL
            for (int n = 0; n < Cells * kWays; n += std::min(kWays, kVectorsPerLine))
              prefetch_to_l2(runs[n / kWays] + at + n % kWays * kLanes + piece.ahead[side]);
          }
          FE_UNROLL
          for (int n = 0; n < Cells * kWays; ++n) {
            const int i = n / kWays, way = n % kWays;
            sum[i][way].add(E::load(left[i] + at + way * kLanes), E::load(right[i] + at + way * kLanes));
          }
        }
        for (; at < whole; at += kLanes) {
          FE_UNROLL
          for (int i = 0; i < Cells; ++i) sum[i][0].add(E::load(left[i] + at), E::load(right[i] + at));
        }
        if (whole == piece.run) continue;
        FE_UNROLL
        for (int i = 0; i < Cells; ++i) {
          const V a = E::load(left[i] + piece.run - kLanes), b = E::load(right[i] + piece.run - kLanes);
          sum[i][kWays - 1].add(fresh ? a : zero, fresh ? b : zero);
        }
      }
      V vectors[Cells];
      FE_UNROLL
      for (int i = 0; i < Cells; ++i) vectors[i] = join<kWays>(sum[i], piece);
      Real totals[Cells * kParts];
      add_across<Ring, kParts, Cells>(vectors, totals);
      FE_UNROLL
      for (int i = 0; i < Cells * kParts; ++i) deposit(sums++, totals[i], piece.adds);
    }
  }

  template <bool Unary, int Cells>
  static void scalar(const Piece& given) {
    using One = typename E::One;
    constexpr int kWays = kCellsAtOnce / Cells;
    const Piece piece = given;
    const auto* terms = piece.plan.terms.data();
    Real* sums = piece.sums;
    for (auto *cell = piece.plan.cells.data(), *end = cell + piece.plan.cells.size(); cell < end;
         cell += Cells) {
      Sum<Ring, One, kParts, Unary> sum[Cells][kWays];
      const Item *left[Cells], *right[Cells];
      FE_UNROLL
      for (int i = 0; i < Cells; ++i) {
        for (auto& way : sum[i]) way.start(repeat<One>(piece.zero));
        left[i] = piece.left + cell[i].offset[kLeft];
        right[i] = Unary ? left[i] : piece.right + cell[i].offset[kRight];
      }
      for (int64_t t = 0; t < piece.terms; t += kWays) {
        FE_UNROLL
        for (int n = 0; n < Cells * kWays; ++n) {
          const int i = n / kWays, way = n % kWays;
          if (way > 0 && t + way >= piece.terms) break;
          sum[i][way].add(E::load_one(left[i] + terms[t + way][kLeft]),
                          E::load_one(right[i] + terms[t + way][kRight]));
        }
      }
      FE_UNROLL
      for (int i = 0; i < Cells; ++i, sums += kParts) {
        const bool is_bare = kParts == 2 && piece.terms == 1;  // an empty complex way would finish as +0
        deposit(sums, is_bare ? sum[i]->finish(piece) : join<kWays>(sum[i], piece), piece.adds);
      }
    }
  }

  template <int Ways, class S>
  static FE_INLINE auto join(const S* ways, const Piece& piece) {
    if constexpr (Ways == 1)
      return ways->finish(piece);
    else
      return Ring::add(join<Ways / 2>(ways, piece), join<Ways / 2>(ways + Ways / 2, piece));
  }

  // The planner puts the lesser access on the left, so only those pairs are compiled.
  template <int Pair = 0>
  static Function lanes_for(Access left, Access right) {
    constexpr Access kFirst = Access(Pair / kAccesses), kSecond = Access(Pair % kAccesses);
    if constexpr (kFirst == Access::Absent) {
      return nullptr;
    } else {
      if constexpr (kFirst <= kSecond && has_access(kGeometry, Type, kFirst) &&
                    has_access(kGeometry, Type, kSecond)) {
        if (left == kFirst && right == kSecond) return &lanes<kFirst, kSecond>;
      }
      return lanes_for<Pair + 1>(left, right);
    }
  }

  template <Access Right = Access::Contiguous>
  static Function adjacent_for(const StreamPlan& plan) {
    if constexpr (Right != Access::Absent) {
      constexpr Access kNext = Right == Access::Contiguous ? Access::Broadcast : Access::Absent;
      if (plan.access[kRight] != Right) return adjacent_for<kNext>(plan);
    }
    if constexpr (!kIsLog) {
      if (plan.addressing == Addressing::WholeRow) return &rows<Right>;
    }
    return &adjacent<Right>;
  }

  template <bool Unary>
  static Function elements_for(const StreamPlan& plan) {
    const bool few = plan.cells.size() < kCellsAtOnce;
    if (plan.form == Form::Dot) return few ? &dot<Unary, 1> : &dot<Unary, kCellsAtOnce>;
    return few ? &scalar<Unary, 1> : &scalar<Unary, kCellsAtOnce>;
  }
};
