// Fetches the block that will be packed next while the tiles multiply this one, so that a thin
// product waits for memory and computes at the same time.

template <Element Type>
class Lookahead {
  using E = Elements<Type>;
  using Item = typename E::Item;
  using Real = typename E::Real;

 public:
  Lookahead(int64_t capacity, char* memory)
      : lines_(reinterpret_cast<int64_t*>(memory)), capacity_(capacity) {}

  // Lists the cache lines of the first block that it sees. Later blocks are taken to have the same shape.
  void learn(Line outer, Line inner) {
    if (count_ > 0) return;
    if (outer.runs[0] > inner.runs[0]) std::swap(outer, inner);
    const int64_t corner = outer.offsets[0] + inner.offsets[0];
    for (int64_t o = 0; o < outer.count; ++o) {
      for (int64_t i = 0; i < inner.count && count_ < capacity_;
           i += std::min<int64_t>(inner.runs[i], kLineItems))
        lines_[count_++] = (outer.offsets[o] + inner.offsets[i] - corner) / kNarrowing;
    }
  }

  void aim(const void* operand, int64_t corner) {
    corner_ = reinterpret_cast<const Real*>(static_cast<const Item*>(operand) + corner);
    next_ = 0;
  }

  // The lines for a tile that can fetch `most`.
  FE_INLINE Prefetch<Real> take(int64_t most) {
    const int64_t first = std::exchange(next_, std::min(next_ + most, count_));
    return {corner_, lines_ + first, next_ - first, false};
  }

 private:
  static constexpr int64_t kLineItems = kLineBytes / sizeof(Item);
  static constexpr int64_t kNarrowing =
      sizeof(Real) * E::kParts / sizeof(Item);  // tiles count in wide elements

  int64_t* const lines_;
  const int64_t capacity_;
  const Real* corner_ = nullptr;
  int64_t count_ = 0, next_ = 0;
};
