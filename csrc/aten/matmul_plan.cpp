#include "aten/matmul_plan.h"

#include <cmath>
#include <optional>

namespace fasteinsum::aten {
namespace {

constexpr int64_t kLongestLoop = 64;
// Against a copied byte: a byte that bmm reads or writes, and a copy that breaks up contiguous runs.
constexpr double kMatrixByte = 0.12, kTransposingCopy = 2;

using Copied = std::array<bool, 3>;

struct Run {
  Dim dim = {1, {0, 0, 0}};  // its whole size, and its innermost strides
  int first = 0, count = 0;  // in Runs::dims
};

struct Runs {
  Dims dims;
  std::vector<Run> all;

  Runs(const Step& step, const Copied& copied) {
    for (auto role : {&Dim::is_batch, &Dim::is_row, &Dim::is_column, &Dim::is_summed}) {
      Dims group = select(step.dims, role);
      if (group.empty()) continue;
      // The last sort decides: a tensor that stays in place, and among copied ones the largest.
      Side leader = kResult;
      const auto rank = [&](Side side) {
        return std::tuple(group[0].in(side), !copied[side], step.bytes(side));
      };
      for (Side side : kSides) leader = rank(side) > rank(leader) ? side : leader;
      sort_by(group, leader);
      for (int i = 0; i < group.size(); ++i) {
        const auto continues = [&](Side s) {
          return copied[s] || group[i].stride[s] == all.back().dim.stride[s] * all.back().dim.size;
        };
        if (i == 0 || !std::ranges::all_of(kSides, continues))
          all.push_back({{1, group[i].stride}, dims.size(), 0});
        all.back().dim.size *= group[i].size, ++all.back().count;
        dims.push_back(group[i]);
      }
    }
  }

  // Indices of the runs with a role, or -1 alone if there is none.
  std::vector<int> with(bool (Dim::*has_role)() const) const {
    std::vector<int> indices;
    for (size_t i = 0; i < all.size(); ++i) {
      if ((all[i].dim.*has_role)()) indices.push_back(i);
    }
    return indices.empty() ? std::vector{-1} : indices;
  }
  Run operator[](int index) const { return index < 0 ? Run{} : all[index]; }
};

bool is_row_major(const Dim& rows, const Dim& columns, Side side) {
  return (columns.size == 1 || columns.stride[side] == 1) &&
         (rows.size == 1 || rows.stride[side] >= columns.size);
}

bool suits_blas(const Dim& rows, const Dim& columns, Side side) {
  return is_row_major(rows, columns, side) || is_row_major(columns, rows, side);
}

struct Candidate {
  Copied copied;
  int batch, rows, columns, sum;  // indices of runs
  int64_t copied_bytes;
  double cost;
  bool plain;  // a single call, on the step's own batch: what torch.einsum would do

  bool loops_over(int run) const { return run != batch && run != rows && run != columns && run != sum; }
};

class Search {
 public:
  Search(const Step& step, const DeviceTraits& device) : step_(step), device_(device) {
    const Element given = step.element[kLeft];
    const bool widening = given != step.element[kResult];
    product_type_ = given == Element::Bool ? Element::F32 : step.element[kResult];
    operand_type_ = widening && device.widens_halves ? given : product_type_;
    for (Side side : {kLeft, kRight})
      forced_[side] = operand_type_ != given || (step.conjugated[side] && device.drops_conjugation);
    forced_[kResult] = product_type_ != step.element[kResult];
  }

  MatmulPlan best() const {
    std::vector<Candidate> candidates;
    for (int mask = 0; mask < 8; ++mask) {
      const Copied copied = {bool(mask & 1), bool(mask & 2), bool(mask & 4)};
      if (std::ranges::any_of(kSides, [&](Side side) { return forced_[side] && !copied[side]; })) continue;
      const Runs runs(step_, copied);
      const std::vector<int> rows = runs.with(&Dim::is_row), columns = runs.with(&Dim::is_column),
                             sums = runs.with(&Dim::is_summed);
      for (size_t n = 0; n < rows.size() * columns.size() * sums.size(); ++n) {
        const auto candidate =
            price(runs, copied, rows[n % rows.size()], columns[n / rows.size() % columns.size()],
                  sums[n / rows.size() / columns.size()]);
        if (candidate) candidates.push_back(*candidate);
      }
      if (mask == 0 && !candidates.empty() && candidates.back().plain) break;
    }
    // Whatever the estimates say, never copy more than the plain lowering does.
    int64_t most_bytes = INT64_MAX;
    for (const Candidate& candidate : candidates)
      most_bytes = candidate.plain ? std::min(most_bytes, candidate.copied_bytes) : most_bytes;
    return build(std::ranges::min(
        candidates, {}, [&](const Candidate& c) { return std::pair(c.copied_bytes > most_bytes, c.cost); }));
  }

 private:
  int64_t copy_bytes(Side side) const {
    return footprint(step_.dims, side) * bytes_of(side == kResult ? product_type_ : operand_type_);
  }

  std::optional<Candidate> price(const Runs& runs, const Copied& copied, int rows, int columns,
                                 int sum) const {
    Candidate candidate = {copied, -1, rows, columns, sum, 0, 0, false};
    const Dim m = runs[rows].dim, n = runs[columns].dim, k = runs[sum].dim;
    for (int i = 0; i < int(runs.all.size()); ++i) {
      if (candidate.loops_over(i) && runs[i].dim.is_kept() &&
          runs[i].dim.size > runs[candidate.batch].dim.size)
        candidate.batch = i;
    }
    const Dim batch = runs[candidate.batch].dim;
    const bool any_strides = batch.size > 1 && m.size * n.size * k.size < device_.any_strides_below;
    const auto fits = [&](const Dim& outer, const Dim& inner, Side side) {
      return any_strides || copied[side] || suits_blas(outer, inner, side);
    };
    if (!fits(m, k, kLeft) || !fits(k, n, kRight) || !fits(m, n, kResult)) return std::nullopt;
    int64_t calls = 1;
    bool accumulates = false;
    for (int i = 0; i < int(runs.all.size()); ++i) {
      if (candidate.loops_over(i)) calls *= runs[i].dim.size, accumulates |= runs[i].dim.is_summed();
    }
    candidate.plain = calls == 1 && (batch.size == 1 || batch.is_batch());

    const int64_t matrix_span = 1 + (m.size - 1) * m.stride[kResult] + (n.size - 1) * n.stride[kResult];
    const bool gaps = !copied[kResult] && (matrix_span != m.size * n.size ||
                                           (batch.size > 1 && batch.stride[kResult] != matrix_span));
    // Adding to a 16-bit result would round at every call, and ATen resolves a lazy conjugate at every call.
    const bool rounds = accumulates && is_half(operand_type_);
    const bool resolves = !candidate.plain && ((step_.conjugated[kLeft] && !copied[kLeft]) ||
                                               (step_.conjugated[kRight] && !copied[kRight]));
    if (calls > kLongestLoop || rounds || resolves || (gaps && device_.needs_contiguous_result))
      return std::nullopt;

    const double elements = m.size * k.size + k.size * n.size + m.size * n.size * (accumulates ? 2 : 1);
    const auto padded = [&](const Dim& side) {
      return side.size == 1 ? 1.0 : round_up(side.size, device_.tile);
    };
    const double per_matrix = device_.matrix + elements * bytes_of(operand_type_) * kMatrixByte +
                              padded(m) * padded(n) * k.size * device_.multiply_add;
    const bool one_by_one = gaps && device_.strided_batch_is_a_loop && !any_strides;
    candidate.cost = calls * (device_.launch * (one_by_one ? batch.size : 1) + batch.size * per_matrix);
    for (Side side : kSides) {
      if (!copied[side]) continue;
      const auto starts_contiguous = [&](const Dim& dim) { return dim.stride[side] == 1; };
      const bool keeps_runs = starts_contiguous(m) || starts_contiguous(n) || starts_contiguous(k);
      candidate.copied_bytes += copy_bytes(side);
      candidate.cost += device_.launch + copy_bytes(side) * (keeps_runs ? 1 : kTransposingCopy);
    }
    return candidate;
  }

  MatmulPlan build(const Candidate& chosen) const {
    Runs runs(step_, chosen.copied);
    MatmulPlan plan = {};
    plan.operand_type = operand_type_, plan.product_type = product_type_;
    plan.copied = chosen.copied, plan.copied_bytes = chosen.copied_bytes, plan.cost = chosen.cost;
    std::vector<int> loops;
    for (int i = 0; i < int(runs.all.size()); ++i) {
      if (chosen.loops_over(i)) loops.push_back(i);
    }

    for (Side side : kSides) {
      if (!plan.copied[side]) continue;
      // The copy keeps innermost whichever side of the matrix is nearer to that already.
      std::vector<int> order = {side == kLeft ? chosen.sum : chosen.columns,
                                side == kRight ? chosen.sum : chosen.rows, chosen.batch};
      if (runs[order[1]].dim.stride[side] < runs[order[0]].dim.stride[side]) std::swap(order[0], order[1]);
      order.insert(order.end(), loops.begin(), loops.end());
      int64_t stride = 1;
      for (int index : order) {
        if (!runs[index].dim.in(side)) continue;
        Run& run = runs.all[index];
        run.dim.stride[side] = stride;
        for (int i = run.first; i < run.first + run.count; stride *= runs.dims[i++].size) {
          plan.copies[side].push_back({runs.dims[i].size, {runs.dims[i].stride[side], 0, stride}});
        }
      }
    }
    plan.batch = runs[chosen.batch].dim, plan.rows = runs[chosen.rows].dim;
    plan.columns = runs[chosen.columns].dim, plan.sum = runs[chosen.sum].dim;
    for (int index : loops) plan.loops.push_back(runs[index].dim);
    // ATen's fast 16-bit kernel for a matrix and a vector takes the vector as a row.
    const bool as_row = is_half(operand_type_) && plan.columns.size == 1 && plan.rows.stride[kResult] == 1;
    if (as_row || !is_row_major(plan.rows, plan.columns, kResult)) swap_operands(plan);

    plan.sum_piece = even_piece(plan.sum.size, device_.longest_sum);
    plan.row_piece =
        even_piece(plan.rows.size,
                   std::max<int64_t>(1, device_.most_elements / std::max(plan.sum_piece, plan.columns.size)));
    const int64_t largest = std::max({plan.row_piece * plan.sum_piece, plan.sum_piece * plan.columns.size,
                                      plan.row_piece * plan.columns.size});
    // Part of the rows of several matrices would be a result with gaps.
    plan.batch_piece =
        plan.row_piece < plan.rows.size
            ? 1
            : even_piece(plan.batch.size, std::max<int64_t>(1, device_.most_elements / largest));
    plan.launches = volume(plan.loops) * ceil_div(plan.sum.size, plan.sum_piece) *
                        ceil_div(plan.rows.size, plan.row_piece) *
                        ceil_div(plan.batch.size, plan.batch_piece) +
                    std::ranges::count(plan.copied, true);
    return plan;
  }

  static void swap_operands(MatmulPlan& plan) {
    plan.swapped = true;
    std::swap(plan.rows, plan.columns);
    std::swap(plan.copied[kLeft], plan.copied[kRight]);
    std::swap(plan.copies[kLeft], plan.copies[kRight]);
    for (Dim* dim : {&plan.batch, &plan.rows, &plan.columns, &plan.sum})
      std::swap(dim->stride[kLeft], dim->stride[kRight]);
    for (Dim& dim : plan.loops) std::swap(dim.stride[kLeft], dim.stride[kRight]);
  }

  const Step& step_;
  const DeviceTraits& device_;
  Element operand_type_, product_type_;
  Copied forced_;
};

}  // namespace

MatmulPlan plan_matmul(const Step& step, const DeviceTraits& device) { return Search(step, device).best(); }

}  // namespace fasteinsum::aten
