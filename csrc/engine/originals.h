// The one model of what torch and NumPy take for a product, from its sizes alone. It decides which calls the
// patch takes, and it prices a step that we hand to their BLAS.
#pragma once

#include "core/convolution.h"
#include "cpu/machine.h"

namespace fasteinsum {

// Of products of an m by k matrix and a k by n one.
struct Stack {
  Element type;
  double batch;
  int64_t m, k, n;
  // Whether the elements of one sum are adjacent.
  bool left_runs_along_sum = true, right_runs_along_sum = false;

  double products() const { return batch * m * k * n; }
  bool is_thin() const { return m == 1 || n == 1; }
};

// The loop in which an original multiplies. The bindings know which one a call would reach.
enum class Route : uint8_t {
  // Of torch
  Gemm,  // its BLAS, or what it has in its place for this dtype
  Gemv,
  Dot,
  PackedGemm,  // whose right matrix was packed beforehand
  BmmLoop,
  MultiplyThenSum,
  Attention,  // of m queries and n keys, with k terms in both products together
  // Of NumPy
  NumpyGemm,
  NumpyDots,
  NumpyLoop,
};

enum class Blas : uint8_t { Mkl, OpenBlas, Accelerate };

// The C library maps a block of this size afresh for each call, and we keep such pages.
constexpr double kMappedBytes = 32 << 20;
constexpr double kLeastThreadedProducts = 1 << 18;  // of one call of OpenBLAS

// In cycles of one core, on the scale of cpu/costs.h.
struct Effort {
  double serial = 0;
  double shared = 0;  // among threads
};

Effort effort_of(Route route, Blas blas, const Stack& stack);

Effort effort_of_convolution(const Convolution& node, bool goes_backwards, bool by_one_dnn,
                             bool has_channels_last, Blas blas);

// Whether torch gives it to oneDNN, which takes half a millisecond over each new shape.
bool compiles_each_shape(const Stack& stack);

// Whether it is MKL on the slower kernels that it gives AMD's processors.
bool is_held_back(Blas blas);

// Of a matrix product, all together.
double price_blas(Blas blas, const Stack& stack);

// Whether it is known to be faster than our kernels on such matrices, so that a step is worth handing to it.
bool blas_leads(Blas blas, const Stack& stack);

// A call as both sides see it.
struct Race {
  Effort original;
  Stack stack;
  double our_call;                 // from the caller to the kernel and back
  double bytes;                    // of the operands and the result
  bool will_recur = false;         // so that planning it once does not count
  bool original_compiles = false;  // for each new shape, so that a tie on a known one is enough
};

// How many cycles our program may take on all its threads together, if the caller is to gain even on a shape
// that has to be planned first. It is 0 if a plan is unlikely to meet that.
double most_cycles_to_win(const Race& race, const cpu::Machine& machine);

}  // namespace fasteinsum
