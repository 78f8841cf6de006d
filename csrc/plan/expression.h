// A parsed equation, and the facts about operands that a plan may depend on.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "step/element.h"

namespace fasteinsum {

using Labels = std::vector<int>;
using Sizes = std::vector<int64_t>;

// Labels are numbered as torch numbers them: the result's axes are 0 to rank - 1, the summed
// labels follow. A label that no term has is of size 1.
struct Expression {
  std::vector<Labels> terms;
  int rank = 0;
  int label_count = 0;
};

// Pairs to contract. Operands count from 0, and each pair's result takes the next number.
using Path = std::vector<std::array<int, 2>>;

struct Operand {
  std::span<const int64_t> sizes, strides;
  Element type;
  bool conjugated, negated;
};

// Each label's size. Returns false if the operands disagree.
bool bind_sizes(const Expression& expression, std::span<const Operand> operands, Sizes& sizes);

// For every operand and then every pair of the path, the labels of a size other than 1 that it has.
std::vector<Labels> labels_along(const Expression& expression, std::span<const Operand> operands,
                                 const Path& path);

// Numbers the labels of some terms afresh, so that `output` is the result.
Expression renumbered(std::vector<Labels> terms, const Labels& output);

}  // namespace fasteinsum
