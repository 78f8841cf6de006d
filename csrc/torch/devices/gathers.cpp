#include "torch/devices/gathers.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_is_all_true.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/zeros_like.h>

#include <numeric>

#include "torch/autograd/node.h"
#include "torch/autograd/semirings/operators.h"
#include "torch/devices/aten.h"
#include "torch/devices/terms.h"
#include "torch/sparse/winners.h"

namespace fasteinsum::aten {
namespace {

constexpr int64_t kMostGathered = 1 << 23;  // elements, from one factor at once

// By label, each entry's index along it.
using Places = std::map<int, at::Tensor>;

void require_all(const at::Tensor& conditions) {
  if (obstacle({conditions}))
    return at::_assert_async(conditions.all(), kIndexOutOfRange);  // a tracer records this
  if (!at::_is_all_true(conditions).item<bool>()) throw Mistake(kIndexOutOfRange);
}

// Sums need a fixed order, which index_add has on the CPU, and index_put elsewhere.
at::Tensor add_rows(at::Tensor totals, const at::Tensor& targets, const at::Tensor& terms) {
  return totals.is_cpu() ? totals.index_add_(0, targets, terms) : totals.index_put_({targets}, terms, true);
}

// The `lookups` are for the first axes. The backward pass adds as add_rows does.
at::Tensor picked_rows(const at::Tensor& table, const Tensors& lookups) {
  if (!table.is_cpu() || (lookups.size() > 1 && !has_derivatives({table}))) {
    c10::List<std::optional<at::Tensor>> list;
    for (const at::Tensor& lookup : lookups) list.push_back(lookup);
    return table.index(list);
  }
  at::Tensor rows = lookups[0];
  for (size_t axis = 1; axis < lookups.size(); ++axis)
    rows = rows.mul(table.sym_size(axis)).add(lookups[axis]);
  return table.flatten(0, lookups.size() - 1).index_select(0, rows);
}

Places checked_places(const Pattern& pattern, at::TensorList indices) {
  const c10::SymInt entries = indices.back().sym_numel();
  at::Tensor numbers = at::arange(entries, indices.back().options().dtype(at::kLong));
  Places places;
  places[pattern.entry] = pattern.leading > 0 ? numbers.new_zeros({}).expand_as(numbers) : numbers;
  for (int axis = pattern.leading - 1; axis > 0; --axis) {
    const c10::SymInt size = indices.back().sym_size(axis).max(1);
    places[pattern.labels[axis]] = numbers.remainder(size);
    numbers = numbers.div(size, "floor");
  }
  if (pattern.leading > 0) places[pattern.labels[0]] = numbers;
  for (size_t axis = pattern.leading; axis < pattern.labels.size(); ++axis) {
    at::Tensor found = indices[axis - pattern.leading].to(at::kLong).flatten();
    if (axis == 0 && pattern.is_compressed) {
      const at::Tensor counts = found.diff();
      require_all(counts.ge(0).all().logical_and(found[0].eq(0)).logical_and(found[-1].eq(entries)));
      found = at::repeat_interleave_symint(counts, std::optional(entries));
    } else {
      require_all(found.ge(0).logical_and(found.lt(pattern.sizes[axis])));
    }
    places[pattern.labels[axis]] = found;
  }
  return places;
}

// Each entry's part of the result, with the entries and then the `dense` labels as its axes. One that no
// factor has is of size 1. The `places` are those of all the entries, or of a piece.
at::Tensor terms_of(const SparseExpression& pass, at::TensorList factors, const Places& places,
                    const Labels& dense, Semiring semiring, bool is_piece) {
  const Pattern& pattern = pass.patterns[0];
  const int entry = pattern.entry;
  // Such a factor has a row for each entry, in order, or else one for all.
  const auto needs_no_gather = [&](int label) {
    return !is_piece && (label == entry || (pattern.leading == 1 && label == pattern.labels[0]));
  };
  Tensors gathered;
  std::vector<Labels> terms;
  for (const Labels& term : pass.terms) {
    at::DimVector order, others;
    Tensors lookups;
    Labels& left = terms.emplace_back();
    for (int axis = 0; int label : term) {
      (places.contains(label) ? order : others).push_back(axis++);
      places.contains(label) ? lookups.push_back(places.at(label)) : left.push_back(label);
    }
    order.append(others);
    const at::Tensor factor = factors[gathered.size()].permute(order);
    const bool is_ready = lookups.empty() || (lookups.size() == 1 && needs_no_gather(term[order[0]]));
    gathered.push_back(is_ready ? factor : picked_rows(factor, lookups));
    if (!lookups.empty()) left.insert(left.begin(), entry);
  }
  Labels output = {entry};
  output.insert(output.end(), dense.begin(), dense.end());
  const Expression expression = renumbered(std::move(terms), output);
  const Element type = *element_of(gathered[0].scalar_type());
  if (semiring != Semiring::Plain) return contract_in_semiring(expression, gathered, semiring, type);
  const Path path = left_to_right(gathered.size());
  Request request = request_on(gathered[0].device());
  request.type = type;
  request.original_path = path;
  request.leeway = Leeway::EarlySums;
  return contract(expression, gathered, request);
}

// The terms have the entries along their first axis, and `targets` says to which row of `empty` each belongs.
at::Tensor summed_in_semiring(const at::Tensor& empty, const at::Tensor& targets, const at::Tensor& terms,
                              Semiring semiring) {
  at::DimVector column(terms.dim(), 1);
  column[0] = -1;
  const at::Scalar zero = empty_sum(terms.scalar_type(), semiring);
  const at::Tensor spread = targets.view(column).expand_as(terms), values = terms.detach(),
                   best = empty.scatter_reduce(0, spread, values,
                                               semiring == Semiring::MinPlus ? "amin" : "amax");
  if (semiring == Semiring::Log) {
    const at::Tensor shift = best.nan_to_num(0, 0, 0);
    const at::Tensor sums =
        add_rows(at::zeros_like(best), targets, terms.sub(shift.index_select(0, targets)).exp());
    return sums.masked_fill(sums.eq(0), 1).log().add(shift).masked_fill(sums.eq(0), zero);
  }
  if (!has_derivatives({terms})) return best;
  if (terms.sym_numel() == 0) return best.add(terms.sum());
  // As in a dense step, a tie goes to the first term.
  const c10::SymInt last = terms.sym_size(0) - 1;
  const at::Tensor entries = at::arange(last + 1, targets.options()).view(column),
                   candidates = entries.where(values.eq(best.index_select(0, targets)), last);
  const at::Tensor first =
      targets.new_full_symint(empty.sym_sizes(), last).scatter_reduce(0, spread, candidates, "amin");
  return terms.gather(0, first).where(best.ne(zero).logical_and(best.eq(best)), best);
}

// The same sum for max_plus and min_plus on the CPU, without holding the terms. Undefined unless each factor
// has all the `dense` labels, or none.
at::Tensor by_winners(const SparseExpression& pass, at::TensorList factors, const Places& places,
                      const Labels& dense, const at::Tensor& empty, const at::Tensor& targets,
                      Semiring semiring) {
  if (semiring == Semiring::Log || !empty.is_floating_point() || !ranges::all_of(factors, is_plain_on_cpu) ||
      !is_plain_on_cpu(targets) || obstacle(factors) || empty.numel() == 0 || targets.numel() == 0 ||
      targets.numel() > INT32_MAX)
    return {};
  std::vector<PickedRows> picked;
  for (const Labels& term : pass.terms) {
    const at::Tensor& factor = factors[picked.size()];
    at::DimVector order;
    at::Tensor rows = at::zeros_like(targets);
    for (int axis = 0; axis < factor.dim(); ++axis) {
      if (!places.contains(term[axis])) continue;
      rows = places.at(term[axis]).add(rows, factor.size(axis));
      order.push_back(axis);
    }
    const bool is_wide = std::ssize(order) < factor.dim();
    for (int label : is_wide ? dense : Labels()) order.push_back(ranges::find(term, label) - term.begin());
    if (std::ssize(order) != factor.dim() || ranges::count(order, factor.dim()) > 0) return {};
    picked.push_back({factor.permute(order).reshape({-1, is_wide ? empty[0].numel() : 1}), rows});
  }
  return best_sums(picked, targets, empty.view({empty.size(0), -1}), semiring == Semiring::MaxPlus)
      .view_as(empty);
}

class GatherTask final : public Task {
 public:
  explicit GatherTask(const Pass& pass)
      : pass_(pass), expression_{{}, pass.result.term, {pass.pattern}, true} {
    for (const Layout& factor : pass.factors) expression_.terms.push_back(factor.term);
    cycles = kCyclesOfLongWork;  // since it waits for the device
  }

  void run(const Buffer* buffers, const Buffer& result, const Context& context) const override {
    // The caller has dealt with autograd and autocast.
    const at::AutoDispatchBelowADInplaceOrView guard;
    const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
    const auto view = [&](const Buffer& buffer, const Layout& layout) {
      at::DimVector sizes;
      for (int label : layout.term) sizes.push_back(context.sizes[label]);
      return static_cast<const at::Tensor*>(buffer.object)->as_strided(sizes, layout.strides);
    };
    Tensors operands;
    for (const Layout& factor : pass_.factors) operands.push_back(view(*buffers++, factor));
    for (size_t i = 0; i < pass_.indices.size(); ++i)
      operands.push_back(*static_cast<const at::Tensor*>(buffers++->object));
    view(result, pass_.result).copy_(run_by_gathers(expression_, operands, pass_.semiring));
  }
  StepReport report() const override { return {"gather and scatter"}; }

 private:
  Pass pass_;
  SparseExpression expression_;
};

}  // namespace

// A bound. A step holds some indices for each entry, and a copy and a gradient of each factor. Beyond that,
// it either holds all its terms, and so a row of every tensor for each entry, or each factor's winner for
// each output.
void require_room(const SparseExpression& step, at::TensorList operands, double most_bytes,
                  bool holds_terms) {
  if (std::isinf(most_bytes)) return;
  const c10::SymDimVector sizes = label_sizes(step, operands);
  // Asking for a symbolic size would tie a traced graph to it, and a guess could refuse a call that fits.
  const auto size = [](const c10::SymInt& number) { return double(number.maybe_as_int().value_or(1)); };
  const Pattern* pattern = step.patterns.empty() ? nullptr : &step.patterns[0];
  const double entries = pattern ? size(operands.back().sym_numel()) : 0;
  const auto bytes_for = [&](const Labels& term) {
    double row = operands[0].element_size(), rows = 1;
    for (const int label : term) (pattern && pattern->has(label) ? rows : row) *= size(sizes[label]);
    return row * (rows + holds_terms * entries);
  };
  constexpr double kCopiesOfOutput = 6;
  const double copies = holds_terms ? 3 : 2, factors = step.terms.size();
  double bytes = (kCopiesOfOutput + (holds_terms ? 0 : copies * factors)) * bytes_for(step.output);
  for (const Labels& term : step.terms) bytes += copies * bytes_for(term);
  if (pattern) bytes += entries * sizeof(int64_t) * (pattern->labels.size() + 2 * factors + 2);
  if (bytes > most_bytes) {
    throw Mistake(
        "memory_limit is too low: for its gradients in a semiring, one step on these sparse operands may "
        "take " +
        std::to_string(int64_t(bytes)) + " bytes, and its share of the limit is " +
        std::to_string(int64_t(most_bytes)));
  }
}

at::Tensor run_by_gathers(const SparseExpression& pass, at::TensorList operands, Semiring semiring,
                          double most_bytes) {
  const Pattern& pattern = pass.patterns[0];
  const at::TensorList factors = operands.slice(0, pass.terms.size());
  const Places places = checked_places(pattern, operands.slice(factors.size()));
  const c10::SymDimVector sizes = label_sizes(pass, operands);

  // The result starts as one row for each combination of the labels that the entries scatter along.
  Labels scattered, dense;
  for (int label : pass.output) (places.contains(label) ? scattered : dense).push_back(label);
  at::Tensor targets = scattered.empty() ? at::zeros_like(places.at(pattern.entry)) : places.at(scattered[0]);
  c10::SymDimVector rows = {1}, shape;
  for (int label : scattered) {
    if (label != scattered[0]) targets = targets.mul(sizes[label]).add(places.at(label));
    rows[0] *= shape.emplace_back(sizes[label]);
  }
  for (int label : dense) rows.push_back(shape.emplace_back(sizes[label]));
  const auto terms_for = [&](const Places& some, bool is_piece) {
    c10::SymDimVector all = rows;
    all[0] = some.at(pattern.entry).sym_size(0);
    return terms_of(pass, factors, some, dense, semiring, is_piece).expand_symint(all);
  };

  at::Tensor result;
  if (semiring != Semiring::Plain) {
    const at::Tensor empty =
        at::full_symint(rows, empty_sum(factors[0].scalar_type(), semiring), factors[0].options());
    result = by_winners(pass, factors, places, dense, empty, targets.contiguous(), semiring);
    if (!result.defined()) {
      require_room(pass, operands, most_bytes, true);
      result = summed_in_semiring(empty, targets, terms_for(places, false), semiring);
    }
  } else {
    const auto width_of = [&](const Labels& term) {
      int64_t width = 1;
      for (int label : term) width *= places.contains(label) ? 1 : sizes[label].expect_int();
      return std::max<int64_t>(width, 1);
    };
    int64_t width = width_of(pass.output);
    for (const Labels& term : pass.terms) width = std::max(width, width_of(term));
    result = factors[0].new_zeros_symint(rows);
    for (int64_t start = 0, piece = ceil_div(kMostGathered, width); start < targets.size(0); start += piece) {
      Places some = places;
      for (auto& [label, found] : some) found = found.slice(0, start, start + piece);
      add_rows(result, targets.slice(0, start, start + piece), terms_for(some, true));
    }
  }
  scattered.insert(scattered.end(), dense.begin(), dense.end());
  at::DimVector order;
  for (int label : pass.output) order.push_back(ranges::find(scattered, label) - scattered.begin());
  return result.reshape_symint(shape).permute(order);
}

std::unique_ptr<const Task> Library::compile_pass(Pass& pass) const {
  if (pass.result.strides.empty()) pass.result.strides = pass.dense_strides(pass.result.term, -1);
  return std::make_unique<GatherTask>(pass);
}

}  // namespace fasteinsum::aten
