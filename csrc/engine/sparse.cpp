#include "engine/sparse.h"

#include <bit>
#include <cmath>

#include "cpu/indexed.h"
#include "engine/caches.h"
#include "engine/host.h"
#include "engine/pages.h"
#include "engine/results.h"
#include "engine/sparse_program.h"

namespace fasteinsum {
namespace {

// Stands for every count in a plan of one pass, where only the price depends on it.
constexpr int64_t kAnyEntries = 1 << 24;
constexpr double kLeastFull = 0.35;  // from which the dense kernels are faster (Zen 5)

void require(bool holds, const char* fault) {
  if (!holds) throw Mistake(fault);
}

// Whether one stride leads through all its elements in order.
bool is_flat(const Operand& array) {
  std::optional<int64_t> expected;
  for (int axis = array.sizes.size() - 1; axis >= 0; --axis) {
    if (array.sizes[axis] == 1) continue;
    if (array.strides[axis] != expected.value_or(array.strides[axis]))
      return ranges::count(array.sizes, 0) > 0;
    expected = array.strides[axis] * array.sizes[axis];
  }
  return true;
}

bool is_nearly_full(const Pattern& pattern, int64_t entries) {
  double whole = 1;
  for (int64_t size : pattern.sizes) whole *= size;
  return pattern.leading == 0 && whole > 0 && entries >= kLeastFull * whole;
}

}  // namespace

int64_t room_for(int64_t entries, bool has_memory_limit) {
  const int kept_bits = has_memory_limit ? 4 : 3;
  return round_up(entries, int64_t(1) << std::max<int>(std::bit_width(uint64_t(entries)) - kept_bits, 0));
}

SparseCall::SparseCall(const Binding& binding, const SparseExpression& expression,
                       std::span<const Operand> operands, const Request& request)
    : binding_(binding), expression_(expression), operands_(operands), request_(request) {
  bind_sizes();
  result_sizes_ = sizes_of(expression.output);
  check_result_size(result_sizes_);
  plan_ = find_plan();
}

void SparseCall::bind_sizes() {
  constexpr const char* kMisfit = "a sparse operand's indices and values do not fit each other, or its shape";
  require(operands_.size() == expression_.operand_count(), kMisfit);
  require(cpu::has_indexed_kernel(working_type(operands_[0].type), request_.semiring),
          "the sparse kernels do not take this dtype");
  sizes_.assign(expression_.label_count(), -1);
  const auto bind = [&](int label, int64_t size) {
    require(sizes_[label] < 0 || sizes_[label] == size, kMisfit);
    sizes_[label] = size;
  };
  const Operand* next = operands_.data();
  for (const Labels& term : expression_.terms) {
    const Operand& factor = *next++;
    require(
        working_type(factor.type) == working_type(operands_[0].type) && factor.sizes.size() == term.size(),
        kMisfit);
    for (const Pattern& pattern : expression_.patterns)
      require(!is_half(factor.type) || !ranges::count(term, pattern.entry),
              "stored values need 32 bits or more");
    for (size_t axis = 0; axis < term.size(); ++axis) bind(term[axis], factor.sizes[axis]);
  }
  for (const Pattern& pattern : expression_.patterns) {
    for (size_t axis = pattern.leading; axis < pattern.labels.size(); ++axis) {
      const Operand& array = *next++;
      require(array.type == Element::I32 || array.type == Element::I64,
              "a sparse operand's indices must be int32 or int64");
      require(std::ssize(array.sizes) == std::max(pattern.leading, 1) && is_flat(array), kMisfit);
      bind(pattern.labels[axis], pattern.sizes[axis]);
      for (int outer = 0; outer < pattern.leading; ++outer) bind(pattern.labels[outer], array.sizes[outer]);
      if (axis == 0 && pattern.is_compressed)
        require(array.sizes[0] - 1 == pattern.sizes[0], kMisfit);
      else
        bind(pattern.entry, pattern.leading > 0 ? 1 : array.sizes[0]);
    }
  }
  for (int64_t& size : sizes_) size = size < 0 ? 1 : size;  // of labels that a stage does not use
}

Sizes SparseCall::sizes_of(const Labels& term) const {
  Sizes sizes(term.size());
  for (size_t axis = 0; axis < term.size(); ++axis) sizes[axis] = sizes_[term[axis]];
  return sizes;
}

bool SparseCall::serves_any_count(const Pattern& pattern) const {
  return expression_.is_one_step && request_.gradients == 0 && request_.memory_limit == kNoLimit &&
         pattern.leading == 0 && !is_nearly_full(pattern, sizes_[pattern.entry]);
}

SharedPlan SparseCall::find_plan() const {
  const bool has_limit = request_.memory_limit != kNoLimit;
  SparseProblem problem = {expression_, operands_, request_, sizes_, {}};
  Key key;
  constexpr uint32_t kNoEquation = UINT32_MAX;  // where a dense call's key has its length
  key.add(&binding_, kNoEquation, expression_.is_one_step, expression_.is_gradient, expression_.terms,
          expression_.output, request_);
  for (const Pattern& pattern : expression_.patterns) {
    int64_t& entries = problem.sizes[pattern.entry];
    const bool is_full = is_nearly_full(pattern, entries);
    if (is_full && !has_limit) problem.nearly_full.push_back(pattern.entry);
    entries = serves_any_count(pattern) ? kAnyEntries : room_for(entries, has_limit);
    key.add(pattern.entry, pattern.labels, pattern.is_compressed, pattern.leading, is_full);
  }
  key.add(problem.sizes);
  for (const Operand& operand : operands_) key.add(static_cast<const Properties&>(operand), operand.strides);
  binding_.add_device_settings(key, request_);
  return caches().calls.get(key, [&] {
    note_new_plan();
    return plan_sparse(binding_, problem);
  });
}

bool SparseCall::is_long() const {
  double cycles = plan_->program->cycles();
  for (const Pattern& pattern : expression_.patterns) {
    if (const int64_t entries = sizes_[pattern.entry]; serves_any_count(pattern))
      cycles = cycles * entries / kAnyEntries + Operand{{plan_->type}, result_sizes_, {}}.bytes();
  }
  return cycles >= kCyclesOfLongWork;
}

bool SparseCall::run(const Buffer* buffers, const Buffer& result, void (*poll)()) const {
  const std::span<const Operand> factors = operands_.first(expression_.terms.size());
  if (run_at(run_of(*plan_, buffers, result, poll), factors)) return true;
  if (request_.is_intermediate || request_.gradients > 0) return false;
  std::vector<cpu::Exponents> exponents;
  for (size_t i = 0; i < factors.size(); ++i)
    exponents.push_back(cpu::exponents_of({factors[i], buffers[i]}, host_machine()));
  std::ignore = run_at(run_of(*second_plan(exponents), buffers, result, poll), {});
  return false;
}

SharedPlan SparseCall::second_plan(std::span<const cpu::Exponents> of_factors) const {
  // Each factor becomes as large as it can, short of an overflow of their sum.
  constexpr int kBitsOfTerms = 32;
  const int share = (std::numeric_limits<double>::max_exponent - kBitsOfTerms) / of_factors.size() - 1;
  const bool is_double = plan_->type == Element::F64 || plan_->type == Element::C128;
  std::vector<int> shifts;
  for (const cpu::Exponents& found : of_factors)
    shifts.push_back(
        !is_double ? 0 : share - (found.most_finite == cpu::Exponents::kNone ? 0 : found.most_finite));
  return plan_in_double(binding_, {expression_, operands_, request_, sizes_, {}}, *plan_, shifts,
                        ranges::all_of(of_factors, &cpu::Exponents::is_finite));
}

}  // namespace fasteinsum
