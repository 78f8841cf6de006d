#include "torch/overrides/choice.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include "engine/choice.h"
#include "torch/binding.h"
#include "torch/compat/saving.h"
#include "torch/devices/aten.h"
#include "torch/run.h"

namespace fasteinsum {
namespace {

// In cycles of one core, on the scale of cpu/costs.h.
constexpr double kOurCall = 3000, kMatmulCall = 12000, kBmmCall = 2500, kOneDnnCall = 25000;
constexpr double kCopiedByte = 0.2, kTransposedElement = 3, kStreamedByte = 0.35;
constexpr double kBlasMatrix = 200, kLoopedMatrix = 2500;  // each of a batch, with MKL and without
constexpr double kPlainOutput = 4, kPlainProduct = 3;      // in bmm's own loop
constexpr int64_t kFewVectors = 16;
// The C library maps a block of this size afresh for each call, and we keep such pages.
constexpr double kMappedBytes = 32 << 20, kFaultedByte = 1;

// torch's way: both operands are broadcast and reshaped to one batch, and go to bmm.
struct TorchsMatmul {
  TorchsMatmul(const at::Tensor& left, const at::Tensor& right)
      : operands({left, right}),
        type(*element_of(left.scalar_type())),
        m(left.dim() == 1 ? 1 : left.size(-2)),
        k(left.size(-1)),
        n(right.dim() == 1 ? 1 : right.size(-1)),
        is_stack(right.dim() > 2) {
    is_valid =
        left.dtype() == right.dtype() && type != Element::Bool && k == right.size(right.dim() == 1 ? 0 : -2);
    for (int64_t axis = -3; axis >= -std::max(left.dim(), right.dim()); --axis) {
      const int64_t a = axis >= -left.dim() ? left.size(axis) : 1,
                    b = axis >= -right.dim() ? right.size(axis) : 1;
      is_valid &= a == b || a == 1 || b == 1;
      batch *= std::max(a, b);
      shares_batch |= a > 1 && b > 1;
      right_varies |= b > 1 && right.stride(axis) != 0;
    }
    is_valid &= left.numel() > 0 && right.numel() > 0;
  }

  double allocating(double elements) const {
    const double bytes = elements * bytes_of(type);
    return bytes >= kMappedBytes ? bytes * kFaultedByte : 0;
  }

  double copying(Side side) const {
    const Operand& operand = operands[side];
    const auto strides = operand.strides.last(std::min<size_t>(operand.strides.size(), 2));
    const bool suits_blas = ranges::count(strides, 1) > 0 || !goes_to_blas();
    if ((!is_stack || matmul_joins_batch(operands, side)) && suits_blas) return 0;
    const double elements = batch * k * (side == kLeft ? m : n);
    const bool keeps_runs = strides.back() == 1 && operand.sizes.back() * bytes_of(type) >= cpu::kLineBytes;
    return elements * (bytes_of(type) * kCopiedByte + (keeps_runs ? 0 : kTransposedElement)) +
           allocating(elements);
  }

  // The gradient of a broadcast operand is first written out for the whole batch.
  double summing(Side side) const {
    const double elements = batch * k * (side == kLeft ? m : n);
    const bool is_broadcast = c10::multiply_integers(operands[side].sizes) < elements;
    return is_broadcast ? elements * bytes_of(type) * kCopiedByte + allocating(elements) : 0;
  }

  // Both sides wait for what is in no cache, which leaves less to gain.
  double streaming() const {
    double bytes = batch * m * n * bytes_of(type);
    for (const Operand& operand : operands) bytes += c10::multiply_integers(operand.sizes) * bytes_of(type);
    return bytes > host_machine().caches.l3 / 2 ? bytes * kStreamedByte : 0;
  }

  // Setting up its primitive takes this long, on one thread.
  double starting() const {
    return type == Element::BF16 && std::min(m, n) > 1 && m * n * k > 4096 ? kOneDnnCall : 0;
  }

  // Of its zeros. Those of an outer product depend on which of BLAS's functions torch calls, and for complex
  // numbers on the order in which that one multiplies.
  bool has_known_signs() const {
    if (k > 1 || type < Element::F32) return true;
    if (!is_stack) return !is_complex(type);
    if (!shares_batch) return false;
    const auto is_dense = [](const Operand& operand) {
      return ranges::equal(operand.strides.last(2), contiguous_strides(operand.sizes.last(2)));
    };
    return !goes_to_blas() || ranges::all_of(operands, is_dense);
  }

  Stack stack() const { return {type, batch, m, k, n}; }
  // Otherwise bmm runs a plain loop of its own, which takes any strides.
  bool goes_to_blas() const { return (m * n * k >= 400 || !is_stack) && !is_integer(type); }

  double multiplying() const {
    const double outputs = batch * m * n;
    if (!goes_to_blas()) return allocating(outputs) + outputs * (kPlainOutput + k * kPlainProduct);
    const Blas blas = aten::torchs_blas();
    return allocating(outputs) + price_blas(blas, stack()) +
           batch * (blas == Blas::Mkl && !is_half(type) ? kBlasMatrix : kLoopedMatrix);
  }

  const TensorOperands operands;
  const Element type;
  const int64_t m, k, n;
  const bool is_stack;
  double batch = 1;
  bool is_valid, right_varies = false, shares_batch = false;
};

bool decide(const at::Tensor& left, const at::Tensor& right, Spelling spelling, bool with_backward) try {
  constexpr double kMostProducts = 0x1p50;
  const TorchsMatmul product(left, right);
  if (!product.is_valid || product.batch * product.m * product.n * product.k > kMostProducts) return false;
  // torch saves a vector itself and not a view of it, which shows if its `.data` is rebound.
  if (with_backward && left.dim() == 1) return false;
  if (!product.has_known_signs()) return false;
  if (switches().takes_every_matmul) return true;
  // With one matrix on the right, torch folds the batch into rows, and the product comes back as mm.
  if (!spelling.is_below_autograd && !product.right_varies) return false;
  double copies = product.copying(kLeft) + product.copying(kRight);
  if (with_backward) copies += product.summing(kLeft) + product.summing(kRight);
  // If so, the three products that torch then makes come back one by one, as bmm.
  if (with_backward && copies == 0) return false;

  Request request = request_on(c10::kCPU);
  request.spelling = spelling;
  request.type = product.type;
  const Expression expression = expression_of_product(left.dim(), right.dim());
  request.expression = &expression;
  const double products = with_backward ? 3 : 1;
  const SharedPlan plan =
      plan_call(tensor_binding(), equation_of_product(left, right), product.operands, {}, request);
  const double saving = with_backward ? (left.nbytes() + right.nbytes()) * kCopiedByte : 0;
  // Against a few vectors, our kernels compute while they wait for the matrix.
  const double computing = plan->program->cycles(), streaming = product.streaming();
  const bool is_thin = product.batch == 1 && std::min(product.m, product.n) <= kFewVectors;
  const double ours = products * (is_thin ? std::max(computing, streaming) : computing + streaming) + saving;
  const double theirs = copies + products * (product.multiplying() + streaming);
  return waited(theirs, request.threads) + product.starting() +
             (!spelling.is_below_autograd ? kMatmulCall : kBmmCall) >
         kLeastGain * (waited(ours, request.threads) + products * kOurCall);
} catch (const Mistake&) {
  return false;
}

// torch then hands float32 to oneDNN, which may multiply it as bfloat16 or TF32.
bool has_lowered_precision(at::ScalarType type) {
  if (type != at::kFloat || (platform::features().has_avx2 && !platform::features().has_avx512)) return false;
  const auto precision =
      at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  return precision == at::Float32Precision::BF16 ||
         (precision == at::Float32Precision::TF32 && platform::features().has_matrix_unit);
}

}  // namespace

Expression expression_of_product(int left_rank, int right_rank) {
  const int batch = std::max(left_rank, right_rank) - 2;
  enum { kRow = -1, kColumn = -2, kSummed = -3 };
  std::vector<Labels> terms(2);
  Labels output;
  for (int label = 0; label < batch; ++label) {
    output.push_back(label);
    if (batch - label <= left_rank - 2) terms[kLeft].push_back(label);
    if (batch - label <= right_rank - 2) terms[kRight].push_back(label);
  }
  if (left_rank > 1) terms[kLeft].push_back(output.emplace_back(kRow));
  for (Labels& term : terms) term.push_back(kSummed);
  if (right_rank > 1) terms[kRight].push_back(output.emplace_back(kColumn));
  return renumbered(std::move(terms), output);
}

bool gains_on_torch(const at::Tensor& left, const at::Tensor& right, Spelling spelling, bool with_backward) {
  constexpr int64_t kFewElements = 256;  // with fewer, a call is all overhead
  const Switches& set = switches();
  if (set.aten_on_cpu || (left.numel() + right.numel() < kFewElements && !set.takes_every_matmul))
    return false;
  Decision decision;
  decision.depend_on(at::get_num_threads() << 8 | spelling.is_below_autograd << 2 | with_backward << 1 |
                     set.takes_every_matmul);
  for (const at::Tensor* operand : {&left, &right})
    decision.depend_on(int(operand->scalar_type()), operand->sizes(), operand->strides().data());
  const std::optional<bool> known = decision.recall();
  return (known ? *known : decision.remember(decide(left, right, spelling, with_backward))) &&
         !has_lowered_precision(left.scalar_type());
}

}  // namespace fasteinsum
