#include "engine/advice.h"

#include <bit>

#include "engine/caches.h"

namespace fasteinsum {
namespace {

constexpr size_t kMostOperandsRounded = 8;  // among more, the roundings of their sizes add up
constexpr int64_t kSmallElements = 4096;    // for which asking takes longer than a worse path does

// Whether there is no path to pick, and torch's dtype is the common one whatever the equation.
bool needs_no_advice(std::span<const Operand> operands, const Sizes& sizes, const Order& order,
                     const Request& request) {
  if (operands.size() > 2 || !(order.kind == Order::LeftToRight || order.is_automatic())) return false;
  const Element common = common_type(operands);
  const auto differs = [&](const Operand& operand) { return operand.type != common; };
  const bool is_mixed_and_empty = ranges::any_of(operands, differs) && ranges::count(sizes, 0);
  return request.type || (common >= Element::I64 && !is_mixed_and_empty);
}

int64_t round_down(int64_t size, int bits_kept) {
  const int dropped = std::max(int(std::bit_width(uint64_t(size))) - bits_kept, 0);
  return size >> dropped << dropped;
}

// Sizes that round alike share their paths, so a program whose sizes keep changing seldom needs Python. The
// paths are those of the rounded sizes, whichever came first. Nothing if the search is not ours.
std::shared_ptr<const Advice> advice_for_similar(const Binding& binding, std::string_view equation,
                                                 std::span<const Operand> operands) {
  const auto is_small = [](const Operand& operand) {
    return operand.bytes() <= kSmallElements * bytes_of(operand.type);
  };
  const int bits_kept = ranges::all_of(operands, is_small) ? 2 : 3;
  Key key;
  if (!binding.add_search_settings(key)) return nullptr;
  key.add(equation);
  std::vector<Sizes> rounded(operands.size());
  std::vector<Operand> similar(operands.begin(), operands.end());
  for (size_t i = 0; i < operands.size(); ++i) {
    for (int64_t size : operands[i].sizes) rounded[i].push_back(round_down(size, bits_kept));
    similar[i].sizes = rounded[i];
    key.add(operands[i].type, rounded[i]);
  }
  return caches().advice.get(
      key, [&] { return std::make_shared<Advice>(binding.advise(equation, similar, {}, true)); });
}

}  // namespace

std::shared_ptr<const Expression> parse(const Binding& binding, std::string_view equation,
                                        std::span<const Operand> operands) {
  Key key;
  key.add(equation);
  for (const Operand& operand : operands) key.add(operand.sizes.size());
  return caches().expressions.get(
      key, [&] { return std::make_shared<Expression>(binding.parse(equation, operands)); });
}

std::shared_ptr<const Advice> advice_for(const Binding& binding, std::string_view equation,
                                         std::span<const Operand> operands, const Sizes& label_sizes,
                                         const Order& order, const Request& request) {
  if (needs_no_advice(operands, label_sizes, order, request))
    return std::make_shared<Advice>(Advice{{Path(operands.size() - 1, {0, 1})}, common_type(operands)});
  if (request.leeway != Leeway::Any && request.type && !request.original_path.empty())
    return std::make_shared<Advice>(
        Advice{{{request.original_path.begin(), request.original_path.end()}}, *request.type});
  const bool native = binding.runs_natively(request.hardware);
  if (native && order.is_automatic() && operands.size() <= kMostOperandsRounded) {
    if (auto advice = advice_for_similar(binding, equation, operands)) return advice;
  }
  return std::make_shared<Advice>(binding.advise(equation, operands, order, native));
}

}  // namespace fasteinsum
