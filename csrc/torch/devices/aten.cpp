#include "torch/devices/aten.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sum.h>

#include <numeric>

#include "torch/devices/terms.h"
#include "torch/tensors.h"

namespace fasteinsum::aten {
namespace {

constexpr int64_t kTensorsOfTerms = 3;  // that a block of a semiring's step holds at once

at::Tensor strided(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides,
                   int64_t offset = 0) {
  if (offset == 0 && tensor.sizes() == sizes && tensor.strides() == strides) return tensor;
  return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset);
}

// Outermost dimension first. One that the tensor lacks has size 1, and broadcasts.
at::Tensor view(const at::Tensor& tensor, DimSpan dims, Side side) {
  at::DimVector sizes, strides;
  for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
    sizes.push_back(dim->in(side) ? dim->size : 1);
    strides.push_back(dim->in(side) ? dim->stride[side] : 1);
  }
  return strided(tensor, sizes, strides);
}

// An axis of size 1 may have any stride, but BLAS checks it all the same.
at::Tensor matrices(const at::Tensor& tensor, Side side, const Dim& batch, const Dim& rows,
                    const Dim& columns, int64_t offset) {
  const int64_t column_stride = columns.size > 1 ? columns.stride[side] : 1;
  const int64_t row_stride = rows.size > 1 ? rows.stride[side] : column_stride == 1 ? columns.size : 1;
  if (batch.size == 1) return strided(tensor, {rows.size, columns.size}, {row_stride, column_stride}, offset);
  return strided(tensor, {batch.size, rows.size, columns.size},
                 {batch.stride[side], row_stride, column_stride}, offset);
}

// False if the device refuses, as cuBLAS does for bfloat16 below compute capability 8.0. It is asked only
// once.
bool try_widening(const at::Tensor& a, const at::Tensor& b, at::Tensor& c) {
  static std::atomic<bool> refused[256][2] = {};  // by the device's index, and the operands' type
  std::atomic<bool>& has_refused = refused[uint8_t(c.device().index())][a.scalar_type() == at::kBFloat16];
  if (has_refused || !may_widen_now(c.device().type())) return false;
  try {
    c.dim() == 3 ? at::bmm_out(c, a, b, c.scalar_type()) : at::mm_out(c, a, b, c.scalar_type());
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    has_refused = true;
  }
  return !has_refused;
}

void multiply(const at::Tensor& a, const at::Tensor& b, at::Tensor c) {
  const at::ScalarType type = c.scalar_type();
  if (a.scalar_type() == type) return void(c.dim() == 3 ? at::bmm_out(c, a, b) : at::mm_out(c, a, b));
  if (!try_widening(a, b, c)) multiply(a.to(type), b.to(type), c);
}

// One piece of the sum at a time, from contiguous operands, and by the plainest calls.
void multiply_densely(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c, const MatmulPlan& plan) {
  if (plan.by_matrices && c.dim() == 3) {
    for (int64_t i = 0; i < c.size(0); ++i) c[i].copy_(at::mm(a[i].contiguous(), b[i].contiguous()));
    return;
  }
  const int64_t terms = a.size(-1), piece = plan.sum_piece;
  for (int64_t start = 0; start < terms; start += piece) {
    const auto dense = [&](const at::Tensor& operand, int axis) {
      if (piece == terms) return operand.contiguous();
      return operand.narrow(axis, start, std::min(piece, terms - start)).clone(at::MemoryFormat::Contiguous);
    };
    const at::Tensor part = start == 0 ? c : c.new_empty(c.sizes());
    multiply(dense(a, -1), dense(b, -2), part);
    if (start > 0) c.add_(part);
  }
}

}  // namespace

Launch::Launch(const Step& step, const DeviceTraits& device)
    : types_(step),
      resolves_conjugates_(device.drops_conjugation),
      avoids_zero_beta_(device.multiplies_by_zero),
      avoids_offsets_(device.needs_whole_result) {
  Dims dims = step.dims;
  sort_by(dims, kLeft);
  sort_by(dims, kResult);
  dims_.assign(dims.begin(), dims.end());
  kept_ = ranges::count_if(dims, &Dim::is_kept);
  const bool sums = kept_ < dims.size();

  if (step.semiring != Semiring::Plain) {
    report_.kernel = "blocks of terms";
    report_.scratch_bytes =
        kTensorsOfTerms *
        std::min(volume(dims), std::max(kTermsInABlock, volume(dims) / footprint(dims, kResult))) *
        bytes_of(step.element[kResult]);
    cycles = device.launch + volume(dims) * bytes_of(step.element[kResult]);
  } else if (sums && !step.unary) {
    const MatmulPlan& plan = matmul_.emplace(plan_matmul(step, device));
    const int64_t calls = plan.launches - ranges::count(plan.copied, true);
    report_ = {plan.batch.size > 1 ? "bmm" : "mm", plan.copied_bytes, plan.copied_bytes, plan.launches};
    if (calls > 1) report_.kernel += ", " + std::to_string(calls) + " calls";
    cycles = plan.cost;
  } else {
    report_.kernel = sums ? "sum" : step.unary ? "copy" : "mul";
    if (!sums && step.unary) report_.copied_bytes = step.bytes(kResult);
    for (Side side : {kLeft, kRight}) {
      const bool widened = step.element[side] != step.element[kResult];
      if (report_.kernel == "copy" || (side == kRight && step.unary) || !(widened || step.conjugated[side]))
        continue;
      report_.scratch_bytes = report_.copied_bytes += footprint(dims, side) * bytes_of(step.element[kResult]);
      ++report_.launches;
    }
    // Elementwise kernels follow the result, and slow down when an operand lies across it.
    const bool across = kept_ > 0 && !sums && std::max(dims[0].stride[kLeft], dims[0].stride[kRight]) > 1;
    cycles =
        device.launch + (step.bytes(kLeft) + step.bytes(kRight) + step.bytes(kResult)) * (across ? 0.6 : 0.3);
  }
  report_.launches += !step.repeats.once();
  memory.scratch = report_.scratch_bytes;
}

at::Tensor Launch::tensor_at(const Buffer& buffer, Side side) const {
  if (const auto* given = static_cast<const at::Tensor*>(buffer.object)) {
    const at::Tensor tensor =
        given->is_neg() ? given->_neg_view() : *given;  // the step's repeats have its sign
    return buffer.offset == 0 ? tensor : strided(tensor, {}, {}, buffer.offset);
  }
  const at::Tensor flat =
      at::from_blob(buffer.data, {span_of(dims_, side)}, scalar_type_of(types_.element[side]));
  return side != kResult && types_.conjugated[side] ? flat.conj() : flat;
}

void Launch::Factors::scale(const at::Tensor& sum) const {
  if (!alpha.equal(1)) sum.mul_(alpha);
}

const at::Tensor& Launch::Factors::scale_old(const at::Tensor& result) const {
  return beta.equal(1) ? result : reads() ? result.mul_(beta) : result.zero_();
}

void Launch::Factors::store(const at::Tensor& sum, const at::Tensor& result) const {
  reads() ? void(scale_old(result).add_(sum, alpha)) : scale(result.copy_(sum));
}

void Launch::run(const Buffer* operands, const Buffer& result, const Context& context) const {
  // The caller has dealt with autograd and autocast, and these views never escape.
  const at::AutoDispatchBelowADInplaceOrView guard;
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  const StandingAside from_own_products;
  const Scaling scaling = types_.scaled ? *context.scaling : Scaling();
  const Element type = types_.element[kResult];
  const Factors factors = {
      scalar_for(type, scaling.alpha * types_.repeats.count, scaling.whole_alpha * types_.repeats.wrapped),
      scalar_for(type, scaling.beta, scaling.whole_beta)};
  if (types_.repeats.never())
    return void(factors.scale_old(view(tensor_at(result, kResult), dims_, kResult)));
  const at::Tensor left = tensor_at(operands[0], kLeft),
                   right = types_.unary ? at::Tensor() : tensor_at(operands[1], kRight);
  const at::Tensor target = tensor_at(result, kResult);
  if (types_.semiring != Semiring::Plain) {
    run_in_semiring(left, right, target);
  } else if (avoids_offsets_ && result.offset != 0 && !types_.scaled) {
    const at::Tensor whole = allocate({span_of(dims_, kResult)}, {1}, type, target.device());
    run(left, right, whole, factors, context);
    view(target, DimSpan(dims_).first(kept_), kResult)
        .copy_(view(whole, DimSpan(dims_).first(kept_), kResult));
  } else {
    run(left, right, target, factors, context);
  }
  if (context.watch) context.watch->advance(cycles);
}

void Launch::run(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result,
                 const Factors& factors, const Context& context) const {
  if (matmul_)
    return multiply_matrices({matmul_->swapped ? right : left, matmul_->swapped ? left : right, result},
                             factors, context);
  at::Tensor out = view(result, DimSpan(dims_).first(kept_), kResult);
  if (!types_.unary) {
    // mul, unlike bmm with a sum of one term, is never rounded to TF32.
    const auto factor = [&](const at::Tensor& operand, Side side) {
      const at::Tensor seen =
          resolves_conjugates_ ? view(operand, dims_, side).resolve_conj() : view(operand, dims_, side);
      return seen.scalar_type() == out.scalar_type() ? seen : seen.to(out.scalar_type());
    };
    const at::Tensor a = factor(left, kLeft), b = factor(right, kRight);
    return factors.reads() ? void(factors.scale_old(out).addcmul_(a, b, factors.alpha))
                           : factors.scale(at::mul_out(out, a, b));
  }
  if (kept_ == std::ssize(dims_)) return factors.store(view(left, dims_, kLeft), out);
  // The operand keeps the order of its memory, since the fast kernels of MPS need a contiguous one. But there
  // the result has to be contiguous first. The summed axes stay in it, with size 1.
  Dims dims;
  for (const Dim& dim : dims_) dims.push_back(dim);
  sort_by(dims, kLeft);
  if (avoids_offsets_ && !view(result, dims, kResult).is_contiguous()) sort_by(dims, kResult);
  at::DimVector summed;
  for (int axis = 0; axis < dims.size(); ++axis) {
    if (dims[dims.size() - 1 - axis].is_summed()) summed.push_back(axis);
  }
  const at::Tensor operand = view(left, dims, kLeft);
  out = view(result, dims, kResult);
  if (factors.reads())
    return factors.store(operand.sum(at::IntArrayRef(summed), true, out.scalar_type()), out);
  factors.scale(at::sum_out(out, operand, at::IntArrayRef(summed), true, out.scalar_type()));
}

void Launch::run_in_semiring(const at::Tensor& left, const at::Tensor& right,
                             const at::Tensor& result) const {
  const Semiring semiring = types_.semiring;
  const at::Tensor out = view(result, dims_, kResult), a = view(left, dims_, kLeft);
  if (types_.widens_infinity()) return void(out.copy_(widened(a, out.scalar_type(), semiring)));
  at::DimVector summed(dims_.size() - kept_);
  std::iota(summed.begin(), summed.end(), 0);
  const std::array factors = {a, types_.unary ? a : view(right, dims_, kRight)};
  compute_in_blocks(factors, out, volume(DimSpan(dims_).subspan(kept_)), [&](at::TensorList block) {
    const at::Tensor sum = semiring_sum(
        types_.unary ? block[0] : semiring_product(block[0], block[1], semiring), summed, semiring);
    return types_.repeats.once() ? sum : sum.add(std::log(types_.repeats.count));
  });
}

void Launch::multiply_in_parts(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c,
                               const Context& context) const {
  if (parts == 1) return multiply(a, b, c);
  const int64_t axis = c.size(0) >= parts ? 0 : c.dim() - 2, size = c.size(axis),
                extent = ceil_div(size, parts);
  const bool cuts_batch = c.dim() == 3 && axis == 0;
  for (int64_t start = 0; start < size && !context.should_stop(); start += extent) {
    const auto part = [&](const at::Tensor& tensor) {
      return tensor.narrow(axis, start, std::min(extent, size - start));
    };
    multiply(part(a), cuts_batch ? part(b) : b, part(c));
  }
}

void Launch::multiply_matrices(std::array<at::Tensor, 3> tensors, const Factors& factors,
                               const Context& context) const {
  const MatmulPlan& plan = *matmul_;
  const at::Tensor result = tensors[kResult];
  for (Side side : kSides) {
    if (!plan.copied[side]) continue;
    const at::Tensor copy =
        allocate({volume(plan.copies[side])}, {1}, side == kResult ? plan.product_type : plan.operand_type,
                 result.device());
    if (side != kResult)
      view(copy, plan.copies[side], kResult).copy_(view(tensors[side], plan.copies[side], kLeft));
    tensors[side] = copy;
  }
  const bool scales_in_call = types_.scaled && !plan.copied[kResult];
  for (int64_t call = 0, calls = volume(plan.loops); call < calls && !context.should_stop(); ++call) {
    Offsets origin = {};
    bool adds = false;
    for (int64_t flat = call; const Dim& loop : plan.loops) {
      const int64_t index = flat % loop.size;
      flat /= loop.size;
      adds |= loop.is_summed() && index > 0;
      for (Side side : kSides) origin[side] += index * loop.stride[side];
    }
    const at::Tensor a = matrices(tensors[kLeft], kLeft, plan.batch, plan.rows, plan.sum, origin[kLeft]),
                     b = matrices(tensors[kRight], kRight, plan.batch, plan.sum, plan.columns,
                                  origin[kRight]),
                     c = matrices(tensors[kResult], kResult, plan.batch, plan.rows, plan.columns,
                                  origin[kResult]);
    if (adds || scales_in_call) {
      const at::Scalar alpha = scales_in_call ? factors.alpha : 1, beta = adds ? 1 : factors.beta;
      if (avoids_zero_beta_ && beta.equal(0)) c.zero_();
      c.dim() == 3 ? c.baddbmm_(a, b, beta, alpha) : c.addmm_(a, b, beta, alpha);
    } else {
      plan.dense ? multiply_densely(a, b, c, plan) : multiply_in_parts(a, b, c, context);
    }
  }
  if (plan.copied[kResult]) {
    Dims back;
    for (const Dim& dim : plan.copies[kResult]) back.push_back(dim);
    sort_by(back, kLeft);
    factors.store(view(tensors[kResult], back, kResult), view(result, back, kLeft));
  } else if (!scales_in_call) {
    factors.scale(view(result, DimSpan(dims_).first(kept_), kResult));
  }
}

}  // namespace fasteinsum::aten
