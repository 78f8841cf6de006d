#include "torch/sparse/winners.h"

#include <ATen/ops/zeros.h>

namespace fasteinsum {
namespace {

// The `best` start as the empty sum. A NaN always wins.
template <class Real, bool IsMaximum>
void find_winners(std::span<const PickedRows> factors, const at::Tensor& targets, const at::Tensor& best,
                  const at::Tensor& winners) {
  struct Source {
    const Real* first;
    const int64_t* rows;
    int64_t width;
  };
  Tensors held;
  std::vector<Source> sources;
  for (const PickedRows& factor : factors) {
    const at::Tensor& matrix = held.emplace_back(factor.matrix.detach().contiguous());
    sources.push_back({matrix.const_data_ptr<Real>(), factor.rows.const_data_ptr<int64_t>(), matrix.size(1)});
  }
  const int64_t width = best.size(1), *const target = targets.const_data_ptr<int64_t>();
  Real* const all_best = best.data_ptr<Real>();
  int32_t* const all_winners = winners.data_ptr<int32_t>();
  std::vector<Real> terms(width);
  for (int32_t entry = 0, entries = targets.numel(); entry < entries; ++entry) {
    ranges::fill(terms, 0);
    for (const Source& source : sources) {
      const Real* const row = source.first + source.rows[entry] * source.width;
      if (source.width == 1) {
        for (const Real number = *row; Real& term : terms) term += number;
      } else {
        std::transform(terms.begin(), terms.end(), row, terms.begin(), std::plus());
      }
    }
    Real* const so_far = all_best + target[entry] * width;
    int32_t* const winner = all_winners + target[entry] * width;
    for (int64_t column = 0; column < width; ++column) {
      const Real term = terms[column], old = so_far[column];
      const bool wins = (IsMaximum ? term > old : term < old) | (term != term);
      so_far[column] = wins ? term : old;
      winner[column] +=
          -int32_t(wins) & (entry - winner[column]);  // with no branch, so that it runs in vectors
    }
  }
}

}  // namespace

at::Tensor best_sums(std::span<const PickedRows> factors, const at::Tensor& targets, const at::Tensor& empty,
                     bool is_maximum) {
  const at::Tensor best = empty.clone(),
                   winners = at::zeros(empty.sizes(), targets.options().dtype(at::kInt));
  const bool is_float = empty.scalar_type() == at::kFloat;
  (is_maximum ? (is_float ? find_winners<float, true> : find_winners<double, true>)
              : (is_float ? find_winners<float, false> : find_winners<double, false>))(factors, targets, best,
                                                                                       winners);
  at::Tensor sums;
  for (const auto& [matrix, rows] : factors) {
    const at::Tensor picks = rows.index_select(0, winners.flatten());
    const at::Tensor won = matrix.size(1) == 1 ? matrix.flatten().gather(0, picks).view_as(best)
                                               : matrix.gather(0, picks.view_as(best));
    sums = sums.defined() ? sums.add(won) : won;
  }
  return sums.where(best.ne(empty).logical_and(best.eq(best)), best);
}

}  // namespace fasteinsum
