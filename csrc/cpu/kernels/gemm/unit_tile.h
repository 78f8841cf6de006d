// The tile on Intel's matrix unit, AMX. Each of its eight registers holds 16 rows of 16 words, laid out as
// cpu/kernels/gemm/words.h leaves a block.

#if FE_X86_BITS == 512
// Assembly, since GCC's intrinsics take no template arguments, and do not say what memory they read.
struct MatrixUnit {
  static FE_INLINE void configure() {
    alignas(64) unsigned char shapes[64] = {1};
    for (int tile = 0; tile < 8; ++tile) {
      shapes[16 + 2 * tile] = 4 * kUnitSide;
      shapes[48 + tile] = kUnitSide;
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  static FE_INLINE void release() { asm volatile("tilerelease"); }

  template <int T>
  FE_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(T));
  }
  template <int T>
  FE_INLINE void load(const void* from, int64_t pitch) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(4 * pitch), "i"(T) : "memory");
  }
  template <int T>
  FE_INLINE void store(void* to, int64_t pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(4 * pitch), "i"(T) : "memory");
  }
  template <Element Type, int Sum, int Left, int Right>
  FE_INLINE void multiply_add() {
    if constexpr (Type == Element::BF16)
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sum), "i"(Left), "i"(Right));
    else if constexpr (Type == Element::I8)
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sum), "i"(Left), "i"(Right));
    else
      asm volatile("tdpbuud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sum), "i"(Left), "i"(Right));
  }
};
#else
// The same in plain C++, so that any processor can test the tile. Unlike the hardware, it keeps subnormals.
class MatrixUnit {
 public:
  static FE_INLINE void configure() {}
  static FE_INLINE void release() {}

  template <int T>
  void zero() {
    std::memset(tiles_[T], 0, sizeof tiles_[T]);
  }
  template <int T>
  void load(const void* from, int64_t pitch) {
    for (int row = 0; row < kUnitSide; ++row)
      std::memcpy(tiles_[T][row], static_cast<const uint32_t*>(from) + row * pitch, sizeof tiles_[T][row]);
  }
  template <int T>
  void store(void* to, int64_t pitch) {
    for (int row = 0; row < kUnitSide; ++row)
      std::memcpy(static_cast<uint32_t*>(to) + row * pitch, tiles_[T][row], sizeof tiles_[T][row]);
  }
  template <Element Type, int Sum, int Left, int Right>
  void multiply_add() {
    using F = Format<Type>;
    constexpr int kTerms = terms_in_word(Type, Method::MatrixUnit);
    const auto term = [](uint32_t word, int place) { return F::widen(word >> 32 / kTerms * place); };
    for (int output = 0; output < kUnitSide * kUnitSide; ++output) {
      const int row = output / kUnitSide, column = output % kUnitSide;
      auto sum = bits<typename F::Real>(tiles_[Sum][row][column]);
      for (int word = 0; word < kUnitSide; ++word) {
        for (int place = 0; place < kTerms; ++place)
          sum += term(tiles_[Left][row][word], place) * term(tiles_[Right][word][column], place);
      }
      tiles_[Sum][row][column] = bits<uint32_t>(sum);
    }
  }

 private:
  uint32_t tiles_[8][kUnitSide][kUnitSide];
};
#endif

// Registers 0 to 2 hold the sums, 3 to 5 the right operand, and 6 and 7 take turns with the left. It always
// computes 16 rows, from whatever the packed block holds past its last.
template <Element Type, class Real>
void multiply_on_unit(const Tile<Real>& tile, int64_t left_pitch, int64_t rows, int64_t vectors) {
  using Buffer = TileBuffer<Real, kUnitSide>;
  MatrixUnit unit;
  const auto for_each_vector = [&](const auto& body) FE_INLINE_LAMBDA {
    body(std::integral_constant<int, 0>());
    if (vectors > 1) body(std::integral_constant<int, 1>());
    if (vectors > 2) body(std::integral_constant<int, 2>());
  };
  const auto add_words = [&](auto left, int64_t word) FE_INLINE_LAMBDA {
    unit.load<decltype(left)::value>(tile.left + word, left_pitch);
    for_each_vector([&](auto v) FE_INLINE_LAMBDA {
      constexpr int kSum = decltype(v)::value;
      unit.load<3 + kSum>(tile.panel + word * Buffer::kWide + kSum * kUnitSide, Buffer::kWide);
      unit.multiply_add<Type, kSum, decltype(left)::value, 3 + kSum>();
    });
  };
  for (int64_t line = 0; line < tile.ahead.count; ++line)
    prefetch_to_l2(tile.ahead.base + tile.ahead.offsets[line]);
  for_each_vector([&](auto v) FE_INLINE_LAMBDA { unit.zero<decltype(v)::value>(); });
  for (int64_t word = 0; word < tile.terms; word += 2 * kUnitSide) {
    add_words(std::integral_constant<int, 6>(), word);
    if (word + kUnitSide < tile.terms) add_words(std::integral_constant<int, 7>(), word + kUnitSide);
  }
  Buffer buffer;
  for_each_vector([&](auto v)
                      FE_INLINE_LAMBDA { unit.store<decltype(v)::value>(buffer.at(0, v), Buffer::kWide); });
  buffer.template deliver<Arithmetic>(tile, rows, vectors);
}
