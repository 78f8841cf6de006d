#include "engine/signs.h"

#include <numeric>
#include <set>

namespace fasteinsum {
namespace {

bool share_a_sum(const Labels& a, const Labels& b, int rank) {
  return ranges::any_of(a, [&](int label) { return label >= rank && ranges::count(b, label) > 0; });
}

bool ends_in_product(const Expression& expression, std::span<const Operand> operands, PathSpan path) {
  if (path.empty()) return expression.only_reorders();
  if (expression.label_count == expression.rank) return true;
  return !find_sums(expression, operands, path).back();
}

// Then every path ends in a sum.
bool sums_link_all(const Expression& expression, std::span<const Operand> operands) {
  std::vector<Labels> labels = labels_along(expression, operands, {});
  // The linked ones move to the front.
  size_t linked = 1;
  for (size_t next = 0; next < linked; ++next) {
    for (size_t other = linked; other < labels.size(); ++other) {
      if (share_a_sum(labels[next], labels[other], expression.rank))
        std::swap(labels[linked++], labels[other]);
    }
  }
  return linked == labels.size();
}

// For each operand, the first one of its factor in the bare products with which the path ends. In
// "ij,jk,k,i->i" from left to right, that is 0, 0, 0 and 3.
std::vector<int> factors_of(const Expression& expression, std::span<const Operand> operands, PathSpan path) {
  const std::vector<bool> sums = find_sums(expression, operands, path);
  std::vector<int> first(sums.size()), factors(sums.size(), -1);
  std::iota(first.begin(), first.end(), 0);
  for (size_t result = operands.size(); const auto& [left, right] : path)
    first[result++] = std::min(first[left], first[right]);
  for (size_t tensor = sums.size(); tensor-- > 0;) {
    const bool is_operand = tensor < operands.size();
    if (factors[tensor] < 0 && (is_operand || sums[tensor])) factors[tensor] = first[tensor];
    if (is_operand) continue;
    for (int input : path[tensor - operands.size()]) factors[input] = factors[tensor];
  }
  factors.resize(operands.size());
  return factors;
}

}  // namespace

bool gives_same_signs(const Expression& expression, std::span<const Operand> operands, PathSpan first,
                      PathSpan second, bool is_complex) {
  const std::vector<int> factors = factors_of(expression, operands, first);
  if (factors != factors_of(expression, operands, second)) return false;
  // A product of complex numbers has sums within it, so the order of three factors matters.
  return !is_complex || std::set(factors.begin(), factors.end()).size() <= 2 || is_same_tree(first, second);
}

void find_last_step(OriginalSteps& original, const Binding& binding, std::string_view equation,
                    const Expression& expression, std::span<const Operand> operands, const Path* asked_for,
                    const Spelling& spelling) {
  const bool is_own_copy = expression.only_reorders() && !spelling.stands_in;
  if (!is_own_copy && binding.adds_to_zero(expression, operands, spelling)) return;
  if (!original.is_known) {
    // Without a sum, NumPy takes all operands in one step, which adds to zero.
    if (spelling.steps != Spelling::InPairs || expression.label_count == expression.rank ||
        sums_link_all(expression, operands))
      return;
    original.path = asked_for ? *asked_for : binding.numpys_path(equation, operands);
    if (original.path.empty()) return;
  }
  // With `optimize`, NumPy gives a single operand to its plain einsum.
  if (operands.size() == 1 && spelling.steps == Spelling::InPairs) return;
  original.ends_in_product = ends_in_product(expression, operands, original.path);
}

}  // namespace fasteinsum
