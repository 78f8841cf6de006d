#include "engine/results.h"

namespace fasteinsum {
namespace {

// Those of an `out` of the wrong shape do not, which its owner learns from the plan.
bool strides_fit(std::span<const int64_t> strides, const Sizes& sizes) {
  return ranges::equal(strides, sizes, [](int64_t stride, int64_t size) { return stride != 0 || size <= 1; });
}

Sizes column_strides(const Sizes& sizes) {
  const Sizes reversed = contiguous_strides(Sizes(sizes.rbegin(), sizes.rend()));
  return Sizes(reversed.rbegin(), reversed.rend());
}

bool spelling_gives_rows(const Binding& binding, const Plan& plan, const Request& request) {
  if (request.spelling.layout != Spelling::RowsFromThree) return request.spelling.layout == Spelling::Rows;
  return plan.expression->terms.size() > 2 &&
         (binding.runs_natively(request.hardware) || !plan.original.is_known);
}

}  // namespace

void check_result_size(const Sizes& sizes) {
  double elements = 1;
  for (int64_t size : sizes) elements *= std::max<int64_t>(size, 1);
  if (elements > 0x1p58) throw OutOfMemory("einsum: cannot allocate a result of more than 2^58 elements");
}

Sizes result_strides(const Binding& binding, const Plan& plan, std::span<const Operand> operands,
                     const Sizes& label_sizes, const Request& request) {
  check_result_size(plan.sizes);
  switch (request.result_order) {
    case ResultOrder::Usual:
      return spelling_gives_rows(binding, plan, request)
                 ? contiguous_strides(plan.sizes)
                 : binding.usual_strides(plan, operands, label_sizes, request);
    case ResultOrder::Rows: return contiguous_strides(plan.sizes);
    case ResultOrder::Columns: return column_strides(plan.sizes);
    default:
      if (!strides_fit(request.strides, plan.sizes)) return contiguous_strides(plan.sizes);
      return Sizes(request.strides.begin(), request.strides.end());
  }
}

}  // namespace fasteinsum
