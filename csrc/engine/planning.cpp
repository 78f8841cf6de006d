#include "engine/planning.h"

#include <cmath>

#include "core/memory_slices.h"
#include "engine/advice.h"
#include "engine/caches.h"
#include "engine/one_step.h"
#include "engine/pages.h"
#include "engine/results.h"
#include "engine/signs.h"
#include "engine/stages.h"

namespace fasteinsum {
namespace {

// A path replaces the original's only if it takes less time by this factor, and by this many cycles.
constexpr double kClearGain = 1.1, kClearCycles = 300;
constexpr int64_t kScratchBesideIntermediates = 16 << 20;

bool is_inexact(Element type, const Request& request) {
  return !is_integer(type) && request.semiring == Semiring::Plain;
}

// Plans one call, whose operands agree on their sizes.
class Planner {
 public:
  Planner(const Binding& binding, std::shared_ptr<const Expression> expression,
          std::span<const Operand> operands, Sizes sizes, const Request& request, OriginalSteps original)
      : binding_(binding),
        expression_(std::move(expression)),
        operands_(operands),
        sizes_(std::move(sizes)),
        request_(request),
        original_(std::move(original)),
        type_(request.type.value_or(common_type(operands))) {}

  // A check has to read values, and would wait for any other device.
  bool may_depart() const {
    return request_.leeway != Leeway::None && binding_.runs_natively(request_.hardware);
  }
  bool has_choice() const { return !original_.is_known || (may_depart() && request_.leeway == Leeway::Any); }

  // The original's path, unless one of the others is clearly cheaper.
  std::shared_ptr<Plan> cheapest(const std::vector<Path>& paths) const {
    if (operands_.size() <= 2) return along(paths[0]);
    if (!has_choice()) return along(original_.path);
    std::shared_ptr<Plan> best;
    for (const Path& path : paths) {
      if (original_.is_known && is_same_tree(path, original_.path)) continue;
      if (!keeps_signs(path)) continue;
      std::shared_ptr<Plan> plan = along(path);
      if (!best || cycles_of(*plan) < cycles_of(*best)) best = std::move(plan);
    }
    if (!best) return along(original_.path);
    const std::shared_ptr<Plan> original = original_.is_known ? try_along(original_.path) : nullptr;
    return original && cycles_of(*original) <= kClearGain * cycles_of(*best) + kClearCycles ? original : best;
  }

  std::shared_ptr<Plan> along(const Path& path, std::span<const Cut> cuts = {},
                              std::vector<PlanRow>* rows = nullptr) const {
    const size_t rows_before = rows ? rows->size() : 0;
    const std::shared_ptr<Plan> plan = compiled(path, cuts, rows, request_);
    if (!plan->program || !plan->program->is_addressed()) return plan;
    // Many threads' scratch memory can take most of what the docs promise, but not beside intermediates.
    const Footprint needed = plan->program->footprint();
    if (needed.scratch <= kScratchBesideIntermediates ||
        needed.total() <= kUnaskedBytes + kScratchBesideIntermediates)
      return plan;
    Request frugal = request_;
    frugal.memory_limit = std::min(frugal.memory_limit, 2 * kScratchBesideIntermediates);
    if (rows) rows->resize(rows_before);
    return compiled(path, cuts, rows, frugal);
  }

  std::shared_ptr<Plan> compiled(const Path& path, std::span<const Cut> cuts, std::vector<PlanRow>* rows,
                                 const Request& for_device) const {
    const std::shared_ptr<Plan> plan = outline(path);
    if (only_views()) return plan;
    if (ranges::count(plan->sizes, 0)) {
      plan->program.emplace();
      return plan;
    }
    for (const Cut& cut : cuts) {
      if (cut.label < 0 || cut.label >= std::ssize(sizes_) || cut.extent < 1)
        throw Mistake("a slice does not fit the equation");
      if (cut.extent < sizes_[cut.label] && !is_empty()) plan->cuts.push_back(cut);
    }
    const Contraction whole = {*expression_, operands_, sizes_, path, options_for(*plan), plan->strides};
    plan->checks_range = whole.options.checks_range;
    const std::unique_ptr<const Device> device = binding_.device_for(for_device);
    if (!plan->cuts.empty()) {
      plan->program = program_in_slices(whole, plan->cuts, *device, rows);
      return plan;
    }
    Tree tree = whole.grow();
    tree.nodes[tree.root].fixed = request_.result_order != ResultOrder::Preferred || is_empty();
    device->arrange(tree);
    plan->program.emplace(tree, *device, rows);
    for (const Axis& axis : tree.nodes[tree.root].axes) plan->strides[axis.label] = axis.stride;
    return plan;
  }

  // The same plan, or one with slices and perhaps another path, if this one needs too much memory.
  std::shared_ptr<Plan> within_memory(std::shared_ptr<Plan> plan, std::string_view equation,
                                      bool may_reorder) const {
    if (plan->is_view() || is_empty()) return plan;
    const Footprint needed = footprint_of(*plan);
    const bool is_large = plan->program->is_addressed() && needed.intermediates > kUnaskedBytes &&
                          plan->cuts.empty() && !request_.in_stages;
    if (is_large && operands_.size() <= 2 && request_.memory_limit == kNoLimit) {
      // A second run needs no more than the original, and may be in a thread that cannot ask Python.
      if (request_.leeway == Leeway::None) return plan;
      if (request_.expression) throw Mistake("only Python could find slices");  // so the original runs it
    }
    if (!is_large && needed.total() <= request_.memory_limit) return plan;
    Planner describer = *this;
    describer.request_.is_described = true;
    const auto measure = [&](const Slicing& slicing) {
      std::vector<PlanRow> rows;
      MemoryProblem::Costs costs = {0, footprint_of(*describer.along(slicing.path, slicing.cuts, &rows))};
      for (const PlanRow& row : rows) costs.flops += row.flops;
      return costs;
    };
    const auto search = [&](bool reorders) {
      const Slicing start = {plan->path, plan->cuts};
      return binding_.find_slices(
          {equation, *expression_, operands_, request_, original_, start, reorders, measure});
    };
    Slicing found = search(may_reorder);
    if (may_reorder && found.path != plan->path && !keeps_signs(found.path)) found = search(false);
    plan = along(found.path, found.cuts);
    plan->keeps_limit = request_.memory_limit != kNoLimit;
    return plan;
  }

  // Stages that are joined can take another order, and with it more memory.
  bool has_room_to_reorder(const Plan& whole) const {
    return whole.is_view() || footprint_of(whole).total() + kUnaskedBytes <= request_.memory_limit;
  }

  // The stages of a call are the original's steps, so backward is too, and a graph holds what the original's
  // would.
  std::shared_ptr<Plan> in_stages(const Path& path, Leeway leeway) const {
    const std::shared_ptr<Plan> plan = outline(path);
    if (only_views()) return plan;
    plan->leeway = leeway;
    plan->stages = split_into_stages(*expression_, operands_, path);
    if (request_.semiring != Semiring::Plain) return plan;
    binding_.study_original(*plan, operands_, request_);
    if (may_depart() && !request_.is_lowered) join_stages(*plan, binding_, operands_, sizes_, request_);
    return plan;
  }

 private:
  static double cycles_of(const Plan& plan) { return plan.program->cycles(); }

  // The strides of gradients and of intermediates are only preferred, and their zeros' signs are not the
  // original's anyway.
  bool keeps_signs(const Path& path) const {
    return !original_.ends_in_product || !is_inexact(type_, request_) ||
           request_.result_order == ResultOrder::Preferred ||
           gives_same_signs(*expression_, operands_, path, original_.path, is_complex(type_));
  }

  bool is_empty() const { return ranges::count(sizes_, 0) > 0; }

  // In stages, every intermediate of a slice is kept, and gradients of them and of the operands come and go.
  Footprint footprint_of(const Plan& plan) const {
    constexpr double kGradientsOfLargest = 3, kCopiesOfOperands = 3, kSlackOfAllocator = 1.25;
    const Footprint of_program = plan.program->footprint();
    if (!request_.in_stages) return of_program;
    Sizes sizes = sizes_;
    for (const Cut& cut : plan.cuts) sizes[cut.label] = cut.extent;
    double elements = 0, largest = 0;
    for (size_t tensor = 0; const Labels& labels : labels_along(*expression_, operands_, plan.path)) {
      double own = 1;
      for (int label : labels) own *= sizes[label];
      const bool is_operand = tensor++ < operands_.size();
      elements += is_operand ? kCopiesOfOperands * own : own;
      if (!is_operand) largest = std::max(largest, own);
    }
    const Element type = request_.semiring != Semiring::Plain && is_half(type_) ? Element::F32 : type_;
    const double bytes = kSlackOfAllocator * (elements + kGradientsOfLargest * largest) * bytes_of(type);
    return {std::max<int64_t>(of_program.intermediates, std::min(bytes, 0x1p62)), 2 * of_program.scratch};
  }

  bool only_views() const {
    return request_.may_view && expression_->only_reorders() && type_ == operands_[0].type;
  }

  std::shared_ptr<Plan> try_along(const Path& path) const try { return along(path); } catch (const Mistake&) {
    return nullptr;  // a step is past what any machine finishes
  }

  std::shared_ptr<Plan> outline(const Path& path) const {
    const auto plan = std::make_shared<Plan>();
    plan->expression = expression_;
    plan->path = path;
    plan->sizes.assign(sizes_.begin(), sizes_.begin() + expression_->rank);
    plan->type = type_;
    plan->semiring = request_.semiring;
    plan->scaled = request_.scaled;
    plan->original = original_;
    plan->memory_limit = request_.memory_limit;
    if (only_views()) return plan;
    plan->strides = result_strides(binding_, *plan, operands_, sizes_, request_);
    return plan;
  }

  // Whether we would sum over a label before all the factors are there that the original has by then. That is
  // so where an operand is expanded along it. NumPy does not even sum an operand's own labels first.
  bool sums_early() const {
    if (operands_.size() < 2) return false;
    InlineVector<int, 16> counts;
    std::fill_n(counts.extend(2 * sizes_.size()), 2 * sizes_.size(), 0);
    int *const varying = counts.data(), *const expanded = varying + sizes_.size();
    for (size_t i = 0; i < operands_.size(); ++i) {
      for (size_t axis = 0; int label : expression_->terms[i]) {
        const bool is_new =
            ranges::find(expression_->terms[i], label) == expression_->terms[i].begin() + axis;
        if (is_new && operands_[i].sizes[axis] > 1)
          ++(is_expanded(operands_[i], axis) ? expanded : varying)[label];
        ++axis;
      }
    }
    for (size_t label = expression_->rank; label < sizes_.size(); ++label) {
      if (varying[label] > 0 && expanded[label] > 0) return true;
      if (varying[label] == 1 && request_.spelling.is_on_arrays()) return true;
    }
    return false;
  }

  // The one rule for range: steps that are not the original's keep float16 in float32, and are checked.
  TreeOptions options_for(const Plan& plan) const {
    // Under autocast, the result of a call in slices can be narrower than its operands.
    const Element common = common_type(operands_);
    TreeOptions options = {type_, is_half(type_) ? promoted(type_, common) : type_, request_.semiring,
                           request_.scaled};
    options.addend_strides = request_.addend_strides;
    const bool is_on_arrays = request_.spelling.is_on_arrays();
    // NumPy rounds to float16 only at the end, and so does a semiring.
    if (is_half(type_) && (is_on_arrays || request_.semiring != Semiring::Plain))
      options.working = Element::F32;
    if (!is_inexact(type_, request_)) return options;
    options.zeros = original_.ends_in_product ? TreeOptions::OfSums : TreeOptions::OfLastStep;
    const bool adds_sum = sums_early();
    options.writes_out_sums = adds_sum && !may_depart();
    const bool cuts_sum =
        ranges::any_of(plan.cuts, [&](const Cut& cut) { return cut.label >= expression_->rank; });
    const bool reorders =
        operands_.size() > 2 &&
        (original_.is_known ? cuts_sum || !is_same_tree(plan.path, original_.path) : is_on_arrays);
    if (!may_depart() || !(adds_sum || reorders)) return options;
    if (type_ == Element::F16 || (type_ == Element::BF16 && adds_sum)) options.working = Element::F32;
    options.checks_range = is_on_arrays ? expression_->label_count <= kLetters : original_.is_known;
    return options;
  }

  const Binding& binding_;
  const std::shared_ptr<const Expression> expression_;
  const std::span<const Operand> operands_;
  const Sizes sizes_;  // by label
  Request request_;
  const OriginalSteps original_;
  const Element type_;
};

OriginalSteps known(PathSpan path) { return {true, {path.begin(), path.end()}, {}}; }

// `advised` is the path that the call's order gives, or the best that a search has found.
OriginalSteps original_steps(const Binding& binding, std::string_view equation,
                             std::span<const Operand> operands, const Order& order, const Request& request,
                             const Path& advised) {
  if (operands.size() <= 2) return known(advised);
  if (!request.original_path.empty()) return known(request.original_path);
  if (request.spelling.is_on_arrays() || request.semiring != Semiring::Plain) return {};
  // A path that was asked for is as good as the original's, unless we can check it against that.
  const bool is_binding =
      request.spelling.stands_in || request.in_stages || !binding.runs_natively(request.hardware);
  if (!order.is_automatic() && is_binding) return known(advised);
  if (!is_plainly_spelled(equation)) return {};
  return known(request.spelling.steps == Spelling::Searched ? binding.torchs_path(equation, operands)
                                                            : left_to_right(operands.size()));
}

SharedPlan make_plan(const Binding& binding, std::string_view equation, std::span<const Operand> operands,
                     const Order& order, Request request, std::vector<PlanRow>* rows) {
  const auto expression = request.expression ? *request.expression : parse(binding, equation, operands);
  Sizes sizes;
  if (!bind_sizes(*expression, operands, sizes)) {
    if (!request.expression)
      binding.advise(equation, operands, order, false);  // which throws, and names the label
    throw Mistake("the operands disagree on a size");
  }
  if (const auto quick = order.is_automatic() ? plan_one_step(binding, expression, operands, sizes, request)
                                              : std::nullopt) {
    if (rows && *quick) describe_one_step(**quick, operands, sizes, *rows);
    return *quick;
  }
  if (request.semiring != Semiring::Plain) {
    request.type = request.type.value_or(common_type(operands));
    if (!has_semiring(*request.type, request.semiring))
      throw Mistake("this semiring does not take the dtype");
  }
  const auto advice = advice_for(binding, equation, operands, sizes, order, request);
  if (!request.type) request.type = advice->type;
  OriginalSteps original = original_steps(binding, equation, operands, order, request, advice->paths[0]);
  find_last_step(original, binding, equation, *expression, operands,
                 order.is_automatic() ? nullptr : &advice->paths[0], request.spelling);
  const Planner planner(binding, expression, operands, std::move(sizes), request, original);
  const Leeway leeway = order.is_automatic() ? request.leeway : Leeway::EarlySums;
  // With gradients the path is the original's, wherever it has one.
  if (request.in_stages && request.memory_limit == kNoLimit && request.cuts.empty())
    return planner.in_stages(original.is_known ? original.path : planner.cheapest(advice->paths)->path,
                             leeway);
  const bool picks_path = request.in_stages ? !original.is_known : leeway == Leeway::Any;
  std::shared_ptr<Plan> plan =
      picks_path ? planner.cheapest(advice->paths)
                 : planner.along(request.in_stages ? original.path : advice->paths[0], request.cuts);
  if (picks_path && !request.cuts.empty()) plan = planner.along(plan->path, request.cuts);
  plan = planner.within_memory(std::move(plan), equation,
                               picks_path && leeway == Leeway::Any && planner.has_choice());
  if (rows) planner.along(plan->path, plan->cuts, rows);
  if (!request.in_stages) return plan;
  // In slices, the stages only tell what the original would save.
  const std::shared_ptr<Plan> staged =
      planner.in_stages(plan->path, planner.has_room_to_reorder(*plan) ? leeway : Leeway::EarlySums);
  staged->cuts = plan->cuts;
  return staged;
}

// Python reads equations, which cannot have a label in the result alone.
std::string spell_for_advice(const Expression& expression) {
  Labels present;
  for (int label = 0; label < expression.rank; ++label) {
    const auto holds = [&](const Labels& term) { return ranges::count(term, label) > 0; };
    if (ranges::any_of(expression.terms, holds)) present.push_back(label);
  }
  return spell(renumbered(expression.terms, present));
}

SharedPlan make_part(const Binding& binding, const Expression& expression, std::span<const Operand> operands,
                     const Request& request, std::vector<PlanRow>* rows) {
  Sizes sizes;
  if (!bind_sizes(expression, operands, sizes))
    throw std::runtime_error("einsum: an operand changed its shape between steps");
  OriginalSteps original =
      operands.size() > 2 ? known(request.original_path) : known(left_to_right(operands.size()));
  find_last_step(original, binding, {}, expression, operands, nullptr, request.spelling);
  const Planner planner(binding, std::make_shared<Expression>(expression), operands, sizes, request,
                        original);
  if (rows) return planner.along(original.path, {}, rows);
  if (operands.size() <= 2 || !planner.has_choice())
    return planner.within_memory(planner.along(original.path, request.cuts), {}, false);
  const auto advice = advice_for(binding, spell_for_advice(expression), operands, sizes, {}, request);
  const std::shared_ptr<Plan> best = planner.cheapest(advice->paths);
  const bool is_hungry = best->program->footprint().intermediates > kUnaskedBytes;
  return planner.within_memory(is_hungry ? planner.along(original.path) : best, {}, false);
}

}  // namespace

SharedPlan plan_call(const Binding& binding, std::string_view equation, std::span<const Operand> operands,
                     const Order& order, const Request& request) {
  Key key;
  key.add(&binding, equation, order, request, operands);
  binding.add_device_settings(key, request);
  if (operands.size() > 2) binding.add_search_settings(key);
  SharedPlan found = caches().calls.get(
      key,
      [&] {
        SharedPlan plan = make_plan(binding, equation, operands, order, request, nullptr);
        if (plan) note_new_plan();
        return plan;
      },
      request.spelling.is_part);
  const double cycles = !found ? INFINITY : found->program ? found->program->cycles() : 0;
  return !request.decision || request.decision->settle(cycles) ? std::move(found) : nullptr;
}

SharedPlan describe_call(const Binding& binding, std::string_view equation, std::span<const Operand> operands,
                         const Order& order, const Request& request, std::vector<PlanRow>& rows) {
  return make_plan(binding, equation, operands, order, request, &rows);
}

SharedPlan plan_part(const Binding& binding, const Expression& expression, std::span<const Operand> operands,
                     const Request& request) {
  Key key;
  key.add(&binding, expression.rank, expression.terms, request, operands);
  binding.add_device_settings(key, request);
  return caches().parts.get(key, [&] {
    note_new_plan();
    return make_part(binding, expression, operands, request, nullptr);
  });
}

std::vector<PlanRow> describe_part(const Binding& binding, const Expression& expression,
                                   std::span<const Operand> operands, const Request& request) {
  std::vector<PlanRow> rows;
  make_part(binding, expression, operands, request, &rows);
  return rows;
}

SharedPlan plan_like_original(const Binding& binding, const Plan& departed, std::span<const Operand> operands,
                              Request request) try {
  // Some seconds, or as long as a program would have taken that got this far without us.
  constexpr double kBearableCycles = 1e11, kBearableFactor = 1000;
  request.type = departed.type;
  request.result_order = ResultOrder::Exact;
  request.strides = departed.strides;
  request.may_view = false;
  request.scaled = departed.scaled;
  request.original_path = departed.original.path;
  request.leeway = Leeway::None;
  request.spelling.adds_to_zero = !departed.original.ends_in_product;
  request.memory_limit = departed.memory_limit;
  const SharedPlan plan = plan_part(binding, *departed.expression, operands, request);
  const double most = std::max(kBearableCycles, kBearableFactor * departed.program->cycles());
  return plan->program->cycles() <= most ? plan : nullptr;
} catch (const Mistake&) {
  return nullptr;
}

}  // namespace fasteinsum
