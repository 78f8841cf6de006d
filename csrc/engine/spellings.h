// The functions that a call can come through, and how each one's original behaves.
#pragma once

#include <cstdint>

namespace fasteinsum {

struct Spelling {
  // How the original contracts three or more operands.
  enum Steps : uint8_t {
    Searched,     // along opt_einsum's path
    LeftToRight,  // as in TorchScript
    TermByTerm,   // with no intermediates, and with no word of a floating-point fault
    InPairs,      // in an order of its own, and under numpy.errstate
  } steps = Searched;

  // How the result lies in memory.
  enum Layout : uint8_t {
    Usual,         // as the einsum of the operands' library has it
    Rows,          // contiguous
    RowsFromThree  // contiguous if our kernels contract three or more operands
  } layout = Usual;

  // Whose rules say which operands autograd saves as views.
  enum Saving : uint8_t { LikeEinsum, LikeTensordot, LikeMatmul } saving = LikeEinsum;

  // Whether the original adds even a product without a sum to zero, which turns -0 into +0.
  bool adds_to_zero = false;
  bool stands_in = true;           // for the original, under the patch
  bool is_part = false;            // torch makes such calls for others, such as an einsum that we left to it
  bool is_below_autograd = false;  // torch has counted its FLOPs, and bumped the version of its `out`
  bool wakes_blas = false;         // the original would run on the threads of NumPy's BLAS, which then spin

  bool is_on_arrays() const { return steps == TermByTerm || steps == InPairs; }
};

namespace spellings {

constexpr Spelling kOwnOnTensors = {.layout = Spelling::RowsFromThree, .stands_in = false};
constexpr Spelling kOperator = {.stands_in = false};  // torch.ops.fasteinsum.einsum
constexpr Spelling kTorchEinsum = {};
constexpr Spelling kAtenEinsum = {.steps = Spelling::LeftToRight};
constexpr Spelling kTorchTensordot = {
    .layout = Spelling::Rows, .saving = Spelling::LikeTensordot, .adds_to_zero = true};
constexpr Spelling kMatmul = {
    .layout = Spelling::Rows, .saving = Spelling::LikeMatmul, .adds_to_zero = true, .is_part = true};
// mm, mv and bmm, with an addend or an `out`, and the step of bilinear
constexpr Spelling kProduct = {
    .layout = Spelling::Rows, .adds_to_zero = true, .is_part = true, .is_below_autograd = true};

constexpr Spelling kOwnOnArrays = {.steps = Spelling::TermByTerm, .adds_to_zero = true, .stands_in = false};
constexpr Spelling kNumpyEinsum = {.steps = Spelling::TermByTerm, .adds_to_zero = true};
// einsum with `optimize`. Whether it adds to zero depends on NumPy's release.
constexpr Spelling kNumpyInPairs = {.steps = Spelling::InPairs, .wakes_blas = true};
constexpr Spelling kNumpyTensordot = {
    .steps = Spelling::InPairs, .layout = Spelling::Rows, .adds_to_zero = true, .wakes_blas = true};
constexpr Spelling kOwnTensordot = {.steps = Spelling::InPairs,
                                    .layout = Spelling::Rows,
                                    .adds_to_zero = true,
                                    .stands_in = false,
                                    .wakes_blas = true};
constexpr Spelling kPyscfEinsum = {
    .steps = Spelling::InPairs, .layout = Spelling::Rows, .adds_to_zero = true};
constexpr Spelling kCotengraEinsum = {.steps = Spelling::InPairs, .layout = Spelling::Rows};
constexpr Spelling kCotengraTensordot = {
    .steps = Spelling::InPairs, .layout = Spelling::Rows, .wakes_blas = true};
// matmul, dot and the other rows of arrays/products.h
constexpr Spelling kNumpyProduct = {
    .steps = Spelling::InPairs, .layout = Spelling::Rows, .adds_to_zero = true, .is_part = true};

}  // namespace spellings
}  // namespace fasteinsum
