#include "torch/devices/matmul_plan.h"

namespace fasteinsum::aten {
namespace {

constexpr int64_t kLongestLoop = 64;
constexpr int64_t kBlockSide = 128;  // of the largest tiles in a GPU's BLAS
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
        if (i == 0 || !ranges::all_of(kSides, continues))
          all.push_back({{1, group[i].stride}, dims.size(), 0});
        all.back().dim.size *= group[i].size;
        ++all.back().count;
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

bool is_contiguous(const Dim& batch, const Dim& rows, const Dim& columns, Side side) {
  Dims dims;
  for (const Dim& dim : {columns, rows, batch}) {
    if (dim.size > 1) dims.push_back(dim);
  }
  return leading_run(dims, side) == volume(dims);
}

// One way to lower a step: what is copied, and which runs become the sides of the matrices.
struct Candidate {
  Copied copied;
  int rows, columns, sum, batch = -1;  // indices of runs
  Dim m = {}, n = {}, k = {}, b = {};  // those runs
  int64_t calls = 1;
  bool accumulates = false;  // the calls add to one result
  int64_t copied_bytes = 0;
  double cost = 0;

  Candidate(const Runs& runs, const Copied& copies, int row_run, int column_run, int sum_run)
      : copied(copies), rows(row_run), columns(column_run), sum(sum_run) {
    for (int i = 0; i < int(runs.all.size()); ++i) {
      if (loops_over(i) && runs[i].dim.is_kept() && runs[i].dim.size > runs[batch].dim.size) batch = i;
    }
    m = runs[rows].dim;
    n = runs[columns].dim;
    k = runs[sum].dim;
    b = runs[batch].dim;
    for (int i = 0; i < int(runs.all.size()); ++i) {
      if (loops_over(i)) {
        calls *= runs[i].dim.size;
        accumulates |= runs[i].dim.is_summed();
      }
    }
  }

  bool loops_over(int run) const { return run != batch && run != rows && run != columns && run != sum; }
  // A single call, on the step's own batch: what torch.einsum would do.
  bool is_plain() const { return calls == 1 && (b.size == 1 || b.is_batch()); }
  bool result_has_gaps() const {
    const int64_t span = 1 + (m.size - 1) * m.stride[kResult] + (n.size - 1) * n.stride[kResult];
    return !copied[kResult] && (span != m.size * n.size || (b.size > 1 && b.stride[kResult] != span));
  }
};

class Search {
 public:
  Search(const Step& step, const DeviceTraits& device) : step_(step), device_(device) {
    heed_limits();
    const Element given = step.element[kLeft], wanted = step.element[kResult];
    const bool adds_halves = is_half(wanted) && sum_piece_ < length(&Dim::is_summed);
    product_type_ = given == Element::Bool || adds_halves ? Element::F32 : wanted;
    operand_type_ = given != wanted && is_half(given) && device.widens_halves ? given : product_type_;
    for (Side side : {kLeft, kRight})
      forced_[side] = operand_type_ != given || (step.conjugated[side] && device.drops_conjugation);
    forced_[kResult] = product_type_ != wanted || (step.scaled && (dense_ || operand_type_ != wanted));
  }

  MatmulPlan best() const {
    std::vector<Candidate> candidates;
    for (int mask = 0; mask < 8; ++mask) {
      const Copied copied = {bool(mask & 1), bool(mask & 2), bool(mask & 4)};
      if (ranges::any_of(kSides, [&](Side side) { return forced_[side] && !copied[side]; })) continue;
      add_candidates(copied, candidates);
      if (mask == 0 && !candidates.empty() && candidates.back().is_plain()) break;
    }
    const auto rank_as_plain = [](const Candidate& c) { return std::pair(!c.is_plain(), c.copied_bytes); };
    const Candidate plain = ranges::min(candidates, {}, rank_as_plain);
    return build(ranges::min(candidates, {}, [&](const Candidate& c) {
      return std::pair(!is_never_worse(c, plain), c.cost * (c.is_plain() ? 1 : device_.least_gain));
    }));
  }

 private:
  int64_t length(bool (Dim::*has_role)() const) const { return volume(select(step_.dims, has_role)); }

  void heed_limits() {
    const auto elements = [&](Side side) { return footprint(step_.dims, side); };
    if (std::max(elements(kLeft), elements(kRight)) > device_.largest_operand)
      throw Mistake("this device's matrix products are wrong from 2^32 elements in an operand on");
    const bool is_complex_risk = is_complex(step_.element[kLeft]) && device_.longest_complex_sum < INT64_MAX;
    const bool is_wide =
        std::min(length(&Dim::is_row), length(&Dim::is_column)) >= device_.least_side_of_long_sum;
    const int64_t terms = length(&Dim::is_summed);
    sum_piece_ = is_complex_risk ? device_.longest_complex_sum : is_wide ? device_.longest_sum : INT64_MAX;
    // torch's mm guards a long complex sum itself, and its bmm does not.
    by_matrices_ =
        is_complex_risk && terms > sum_piece_ && length(&Dim::is_batch) <= ceil_div(terms, sum_piece_);
    if (by_matrices_) sum_piece_ = INT64_MAX;
    dense_ = is_complex_risk || sum_piece_ < terms ||
             std::max({elements(kLeft), elements(kRight), elements(kResult)}) > device_.largest_view;
  }

  void add_candidates(const Copied& copied, std::vector<Candidate>& candidates) const {
    const Runs runs(step_, copied);
    const std::vector<int> columns = runs.with(&Dim::is_column), rows = runs.with(&Dim::is_row);
    for (int sum : runs.with(&Dim::is_summed)) {
      for (size_t n = 0; n < rows.size() * columns.size(); ++n) {
        Candidate candidate(runs, copied, rows[n % rows.size()], columns[n / rows.size()], sum);
        if (!suits_bmm(candidate) || !is_allowed(candidate)) continue;
        price(candidate);
        candidates.push_back(candidate);
      }
    }
  }

  bool takes_any_strides(const Candidate& c) const {
    return c.b.size > 1 && c.m.size * c.n.size * c.k.size < device_.any_strides_below;
  }

  // The operand that has to be row-major as mm's first one, if any does.
  std::optional<Side> needs_rows(const Candidate& c) const {
    if (!device_.halves_need_rows || !is_half(operand_type_) || c.b.size > 1 ||
        std::min(c.m.size, c.n.size) == 1)
      return std::nullopt;
    return c.copied[kResult] || is_row_major(c.m, c.n, kResult) ? kLeft : kRight;
  }

  bool suits_bmm(const Candidate& c) const {
    if (const auto first = needs_rows(c);
        first && !c.copied[*first] && !is_row_major(first == kLeft ? c.m : c.n, c.k, *first))
      return false;
    const auto fits = [&](const Dim& outer, const Dim& inner, Side side) {
      return c.copied[side] || suits_blas(outer, inner, side);
    };
    return takes_any_strides(c) ||
           (fits(c.m, c.k, kLeft) && fits(c.k, c.n, kRight) && fits(c.m, c.n, kResult));
  }

  bool is_allowed(const Candidate& c) const {
    if (c.result_has_gaps() && device_.needs_whole_result) return false;
    if (c.is_plain()) return true;
    // Adding to a 16-bit result would round at every call, and ATen resolves a lazy conjugate at every call.
    const bool rounds = c.accumulates && is_half(operand_type_);
    const auto resolves = [&](Side side) { return step_.conjugated[side] && !c.copied[side]; };
    const int64_t blocks = c.b.size * ceil_div(c.m.size, kBlockSide) * ceil_div(c.n.size, kBlockSide);
    return c.calls <= kLongestLoop && !rounds && !resolves(kLeft) && !resolves(kRight) &&
           blocks >= device_.blocks_to_fill;
  }

  double matrix_cost(const Candidate& c) const {
    const double elements = (c.m.size + c.n.size) * c.k.size + c.m.size * c.n.size * (c.accumulates ? 2 : 1);
    const auto padded = [&](const Dim& side) {
      return side.size == 1 ? 1.0 : round_up(side.size, device_.tile);
    };
    return device_.matrix + elements * bytes_of(operand_type_) * kMatrixByte +
           padded(c.m) * padded(c.n) * c.k.size * device_.multiply_add;
  }

  void price(Candidate& c) const {
    const bool one_by_one = c.result_has_gaps() && device_.strided_batch_is_a_loop && !takes_any_strides(c);
    c.cost = c.calls * (device_.launch * (one_by_one ? c.b.size : 1) + c.b.size * matrix_cost(c));
    for (Side side : kSides) {
      if (!c.copied[side]) continue;
      const bool keeps_runs = c.m.stride[side] == 1 || c.n.stride[side] == 1 || c.k.stride[side] == 1;
      c.copied_bytes += copy_bytes(side);
      c.cost += device_.launch + copy_bytes(side) * (keeps_runs ? 1 : kTransposingCopy);
    }
  }

  // Whatever the estimates say, never copy more than the plain lowering does. Where the costs are not
  // measured, neither launch more, nor give a product a shorter side.
  bool is_never_worse(const Candidate& c, const Candidate& plain) const {
    const auto launches = [](const Candidate& x) { return x.calls + ranges::count(x.copied, true); };
    const auto shortest = [](const Candidate& x) { return std::min({x.m.size, x.n.size, x.k.size}); };
    return moved_bytes(c) <= plain.copied_bytes &&
           (device_.is_measured || (launches(c) <= launches(plain) && shortest(c) >= shortest(plain)));
  }

  // A call that adds to the result reads and writes it again, as a copy would.
  int64_t moved_bytes(const Candidate& c) const {
    return c.copied_bytes + (length(&Dim::is_summed) / c.k.size - 1) * copy_bytes(kResult);
  }

  int64_t copy_bytes(Side side) const {
    return footprint(step_.dims, side) * bytes_of(side == kResult ? product_type_ : operand_type_);
  }

  // Gives the runs their strides in the copy, innermost first as `order` lists them.
  static std::vector<Dim> lay_out_copy(Runs& runs, const std::vector<int>& order, Side side) {
    std::vector<Dim> copy;
    int64_t stride = 1;
    for (int index : order) {
      if (!runs[index].dim.in(side)) continue;
      Run& run = runs.all[index];
      run.dim.stride[side] = stride;
      for (int i = run.first; i < run.first + run.count; stride *= runs.dims[i++].size)
        copy.push_back({runs.dims[i].size, {runs.dims[i].stride[side], 0, stride}});
    }
    return copy;
  }

  MatmulPlan build(const Candidate& chosen) const {
    Runs runs(step_, chosen.copied);
    MatmulPlan plan = {};
    plan.operand_type = operand_type_;
    plan.product_type = product_type_;
    plan.dense = dense_;
    plan.by_matrices = by_matrices_;
    plan.copied = chosen.copied;
    plan.copied_bytes = chosen.copied_bytes;
    plan.cost = chosen.cost;
    std::vector<int> loops;
    for (int i = 0; i < int(runs.all.size()); ++i) {
      if (chosen.loops_over(i)) loops.push_back(i);
    }
    const bool transposed = !chosen.copied[kResult] && !is_row_major(chosen.m, chosen.n, kResult);
    for (Side side : kSides) {
      if (!plan.copied[side]) continue;
      std::vector<int> order = {side == kLeft ? chosen.sum : chosen.columns,
                                side == kRight ? chosen.sum : chosen.rows, chosen.batch};
      // The copy keeps innermost whichever side of the matrix is nearer to that already.
      const bool is_nearer = runs[order[1]].dim.stride[side] < runs[order[0]].dim.stride[side];
      const bool is_bound = dense_ || needs_rows(chosen) == side || (side == kResult && needs_rows(chosen));
      if (is_bound ? transposed : is_nearer) std::swap(order[0], order[1]);
      order.insert(order.end(), loops.begin(), loops.end());
      plan.copies[side] = lay_out_copy(runs, order, side);
    }
    plan.batch = runs[chosen.batch].dim;
    plan.rows = runs[chosen.rows].dim;
    plan.columns = runs[chosen.columns].dim;
    plan.sum = runs[chosen.sum].dim;
    for (int index : loops) plan.loops.push_back(runs[index].dim);
    // ATen's fast 16-bit kernel for a matrix and a vector takes the vector as a row.
    const bool as_row = is_half(operand_type_) && plan.columns.size == 1 && plan.rows.stride[kResult] == 1;
    if ((as_row && !dense_) || !is_row_major(plan.rows, plan.columns, kResult)) swap_operands(plan);
    const auto count_dense_copy = [&](const Dim& outer, const Dim& inner, Side side) {
      if (dense_ && (sum_piece_ < plan.sum.size || !is_contiguous(plan.batch, outer, inner, side)))
        plan.copied_bytes += plan.batch.size * outer.size * inner.size * bytes_of(operand_type_);
    };
    count_dense_copy(plan.rows, plan.sum, kLeft);
    count_dense_copy(plan.sum, plan.columns, kRight);
    plan.sum_piece = even_piece(plan.sum.size, sum_piece_);
    plan.launches =
        volume(plan.loops) * (by_matrices_ ? plan.batch.size : ceil_div(plan.sum.size, plan.sum_piece)) +
        ranges::count(plan.copied, true);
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
  int64_t sum_piece_;
  bool dense_, by_matrices_;
};

}  // namespace

MatmulPlan plan_matmul(const Step& step, const DeviceTraits& device) { return Search(step, device).best(); }

}  // namespace fasteinsum::aten
