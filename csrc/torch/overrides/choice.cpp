#include "torch/overrides/choice.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include "engine/host.h"
#include "torch/binding.h"
#include "torch/compat/saving.h"
#include "torch/devices/aten.h"
#include "torch/run.h"

namespace fasteinsum {
namespace {

// In cycles of one core, on the scale of cpu/costs.h. Measured on Zen 5.
constexpr double kOurCall = 5300, kAddendCall = 1900, kOurAddendCall = 3500, kMatmulCall = 5000;
constexpr double kCopiedByte = 0.2, kTransposedElement = 3, kAddedByte = 0.1;
constexpr double kRangeCheck = 6000, kUpdatedByte = 0.1;  // of an update in place: see RescaledSum
constexpr int64_t kFewElements = 256;                     // with fewer, a call is all overhead
constexpr int64_t kMostRecurringRows = 64;  // with no more, a layer soon has a plan for each count
constexpr double kFaultedByte = 1;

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

  // Otherwise bmm runs a plain loop of its own, which takes any strides.
  bool goes_to_blas() const { return (m * n * k >= 400 || !is_stack) && !is_integer(type); }

  Route route(bool is_packed) const {
    if (is_stack) return m * n * k < 400 ? Route::BmmLoop : Route::Gemm;
    if (operands[kRight].sizes.size() == 1)
      return operands[kLeft].sizes.size() == 1 ? Route::Dot : Route::Gemv;
    return is_packed ? Route::PackedGemm : Route::Gemm;
  }

  Stack stack() const {
    const auto right = operands[kRight].strides;
    return {type,
            batch,
            m,
            k,
            n,
            k == 1 || operands[kLeft].strides.back() == 1,
            k == 1 || right[std::max<size_t>(right.size(), 2) - 2] == 1};
  }

  const TensorOperands operands;
  const Element type;
  const int64_t m, k, n;
  const bool is_stack;
  double batch = 1;
  bool is_valid, right_varies = false, shares_batch = false;
};

double bytes_in(const at::Tensor& tensor) { return double(tensor.numel()) * tensor.itemsize(); }

// The weights of a layer keep their shape.
bool is_learnt(const at::Tensor& matrix) { return matrix.dim() == 2 && matrix.requires_grad(); }

// That our program may take. With gradients, it stands for the three products of forward and backward.
double most_cycles(const at::Tensor& left, const at::Tensor& right, const Circumstances& with) {
  constexpr double kMostProducts = 0x1p50;
  const TorchsMatmul product(left, right);
  if (!product.is_valid || product.batch * product.m * product.n * product.k > kMostProducts) return 0;
  // torch saves a vector itself and not a view of it, which shows if its `.data` is rebound.
  if ((with.has_backward && left.dim() == 1) || !product.has_known_signs()) return 0;
  if (switches().takes_every_matmul) return INFINITY;
  const bool is_matmul = !with.spelling.is_below_autograd;
  if (left.dim() + right.dim() == 2 && (left.stride(0) != 1 || right.stride(0) != 1))
    return 0;  // we would gather
  // With one matrix on the right, torch folds the batch into rows, and the product comes back as mm.
  if (is_matmul && !product.right_varies) return 0;
  double copies = product.copying(kLeft) + product.copying(kRight);
  if (with.has_backward) {
    copies += product.summing(kLeft) + product.summing(kRight);
    // Without copies, the three products that torch then makes come back one by one, as bmm.
    if (copies == 0) return 0;
    const double saving = (bytes_in(left) + bytes_in(right)) * kCopiedByte;
    copies = (copies - saving) / 3;
  }
  const double outputs = product.batch * product.m * product.n,
               result_bytes = outputs * bytes_of(product.type);
  Race race = {effort_of(product.route(with.is_packed), aten::torchs_blas(), product.stack()),
               product.stack(), kOurCall, bytes_in(left) + bytes_in(right) + result_bytes};
  race.original_compiles = product.goes_to_blas() && compiles_each_shape(race.stack);
  race.will_recur =
      (is_learnt(right) || (race.original_compiles && !product.is_stack)) && product.m <= kMostRecurringRows;
  double& work = race.original.shared > 0 ? race.original.shared : race.original.serial;
  work += copies + product.allocating(outputs) +
          (with.addend && !with.is_in_place ? result_bytes * kAddedByte : 0);
  race.original.serial += is_matmul ? kMatmulCall : with.addend ? kAddendCall : 0;
  if (with.is_in_place) race.our_call += kRangeCheck + result_bytes * kUpdatedByte;
  race.our_call += with.addend ? kOurAddendCall : 0;
  return most_cycles_to_win(race, host_machine().with_threads(at::get_num_threads()));
}

// A refusal is remembered, so all that the plan depends on has to count here. Returns false for a call that
// is known to be torch's.
bool begin_deciding(Decision& decision, int circumstances, std::initializer_list<const at::Tensor*> tensors) {
  const Switches& set = switches();
  const int64_t elements = tensors.begin()[kLeft]->numel() + tensors.begin()[kRight]->numel();
  if (set.aten_on_cpu || (elements < kFewElements && !set.takes_every_matmul)) return false;
  decision.depend_on(int64_t(at::get_num_threads()) << 32 | circumstances << 1 | set.takes_every_matmul);
  const at::Tensor &left = *tensors.begin()[kLeft], &right = *tensors.begin()[kRight];
  decision.depend_on(uint64_t(limit_of_patch) << 1 |
                     (left.is_alias_of(right) && left.storage_offset() == right.storage_offset()));
  for (const at::Tensor* tensor : tensors) {
    const int type = tensor ? int(tensor->scalar_type()) << 2 | tensor->is_conj() << 1 | tensor->is_neg() : 0;
    tensor ? decision.depend_on(type, tensor->sizes(), tensor->strides().data()) : decision.depend_on(0);
  }
  return !decision.was_passed_on();
}

}  // namespace

bool has_lowered_precision(at::ScalarType type) {
  if (type != at::kFloat || (platform::features().has_avx2 && !platform::features().has_avx512)) return false;
  const auto precision =
      at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  return precision == at::Float32Precision::BF16 ||
         (precision == at::Float32Precision::TF32 && platform::features().has_matrix_unit);
}

std::shared_ptr<const Expression> expression_of_product(int left_rank, int right_rank) {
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
  return std::make_shared<const Expression>(renumbered(std::move(terms), output));
}

bool may_gain_on_torch(Decision& decision, const at::Tensor& left, const at::Tensor& right,
                       const Circumstances& with) {
  const int circumstances = with.spelling.is_below_autograd | with.has_backward << 1 | with.is_packed << 2 |
                            with.is_scaled << 3 | with.is_in_place << 4 | is_learnt(right) << 5;
  return begin_deciding(decision, circumstances, {&left, &right, with.addend, with.out}) &&
         decision.allow(most_cycles(left, right, with)) &&
         !declines_if(has_lowered_precision(left.scalar_type()), kLoweredPrecision);
}

bool plan_gains(const Decision& decision, const at::Tensor& left, const at::Tensor& right,
                Spelling spelling) {
  const auto expression = expression_of_product(left.dim(), right.dim());
  Request request = request_on(c10::kCPU);
  request.type = element_of(left.scalar_type());
  request.spelling = spelling;
  request.expression = &expression;
  request.decision = &decision;
  try {
    return plan_call(tensor_binding(), equation_of_product(left, right), TensorOperands({left, right}), {},
                     request) != nullptr;
  } catch (const Mistake&) {
    return false;
  }
}

bool may_gain_on_sum(Decision& decision, const at::Tensor& left, const at::Tensor& right, double outputs,
                     int64_t terms) {
  decision.depend_on(terms);
  if (!begin_deciding(decision, 0, {&left, &right})) return false;
  if (switches().takes_every_matmul) return true;
  const Stack stack = {*element_of(left.scalar_type()), outputs, 1, terms, 1};
  const Race race = {effort_of(Route::MultiplyThenSum, aten::torchs_blas(), stack), stack, kOurCall,
                     bytes_in(left) + bytes_in(right)};
  return decision.allow(most_cycles_to_win(race, host_machine().with_threads(at::get_num_threads())));
}

}  // namespace fasteinsum
