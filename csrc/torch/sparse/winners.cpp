#include "torch/sparse/winners.h"

#include <ATen/ops/zeros.h>

#include "engine/host.h"
#include "torch/binding.h"

namespace fasteinsum {
namespace {

// The `best` start as the empty sum, and a NaN always wins. Gives the winners, as integers of Real's size.
template <class Real, class Integer, bool IsMaximum>
at::Tensor find_winners(std::span<const PickedRows> factors, const at::Tensor& targets,
                        const at::Tensor& best) {
  typedef Real Reals __attribute__((vector_size(16)));
  typedef Integer Integers __attribute__((vector_size(16)));
  constexpr int64_t kLanes = sizeof(Reals) / sizeof(Real);
  Tensors matrices;
  for (const PickedRows& factor : factors)
    matrices.push_back(factor.matrix.detach().resolve_neg().contiguous());
  const at::Tensor winners = at::zeros(best.sizes(), c10::CppTypeToScalarType<Integer>::value);
  const int64_t width = best.size(1), *const target = targets.const_data_ptr<int64_t>();
  Real* const all_best = best.data_ptr<Real>();
  Integer* const all_winners = winners.data_ptr<Integer>();

  struct Source {
    const Real* first;
    const int64_t* rows;
  };
  std::vector<Source> narrow, wide;
  for (size_t i = 0; i < factors.size(); ++i)
    (matrices[i].size(1) < width ? narrow : wide)
        .push_back({matrices[i].const_data_ptr<Real>(), factors[i].rows.const_data_ptr<int64_t>()});
  const auto let_compete = [&, width, target, all_best, all_winners](Integer entry) {
    Real weight = 0;
    for (const Source& source : narrow) weight += source.first[source.rows[entry]];
    const int64_t start = target[entry] * width;
    // On numbers or on vectors.
    const auto compete = [&](int64_t column, auto term, auto own) {
      for (const Source& source : wide) {
        decltype(term) part;
        std::memcpy(&part, source.first + source.rows[entry] * width + column, sizeof part);
        term += part;
      }
      decltype(term) old;
      decltype(own) winner;
      std::memcpy(&old, all_best + start + column, sizeof old);
      std::memcpy(&winner, all_winners + start + column, sizeof winner);
      const auto wins = (IsMaximum ? term > old : term < old) | (term != term);
      old = wins ? term : old;
      winner = wins ? own : winner;
      std::memcpy(all_best + start + column, &old, sizeof old);
      std::memcpy(all_winners + start + column, &winner, sizeof winner);
    };
    int64_t column = 0;
    for (; column + kLanes <= width; column += kLanes) compete(column, Reals{} + weight, Integers{} + entry);
    for (; column < width; ++column) compete(column, weight, entry);
  };
  // Each thread looks at all the entries, and takes those for its own rows.
  const cpu::Machine machine = on_torchs_threads(host_machine());
  const int workers =
      std::min<int64_t>(machine.workers_for(double(targets.numel()) * width), ceil_div(width, kLanes));
  cpu::share(machine.pool, best.size(0), workers, workers, [&](int64_t, int64_t first, int64_t end) {
    for (Integer entry = 0, entries = targets.numel(); entry < entries; ++entry) {
      if (target[entry] >= first && target[entry] < end) let_compete(entry);
    }
  });
  return winners;
}

}  // namespace

at::Tensor best_sums(std::span<const PickedRows> factors, const at::Tensor& targets, const at::Tensor& empty,
                     bool is_maximum) {
  const auto find =
      empty.scalar_type() == at::kFloat
          ? (is_maximum ? find_winners<float, int32_t, true> : find_winners<float, int32_t, false>)
          : (is_maximum ? find_winners<double, int64_t, true> : find_winners<double, int64_t, false>);
  const at::Tensor best = empty.clone(), winners = find(factors, targets, best).flatten();
  at::Tensor sums;
  for (const auto& [matrix, rows] : factors) {
    const auto of_winners = [&](const at::Tensor& of_entries) {
      return of_entries.index_select(0, winners).view_as(best);
    };
    const at::Tensor won = matrix.size(1) == 1 ? of_winners(matrix.flatten().index_select(0, rows))
                                               : matrix.gather(0, of_winners(rows));
    sums = sums.defined() ? sums.add(won) : won;
  }
  return sums.where(is_maximum ? best.gt(empty) : best.lt(empty), best);
}

}  // namespace fasteinsum
