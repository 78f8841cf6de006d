// Sparse operands, as the engine sees them.
//
// A sparse operand is two things. Its values are an ordinary factor, with a label that numbers the entries.
// Its pattern says which index each entry has along the operand's sparse labels. So with A in COO,
// "ij,jd->id" has the terms e and jd, the output id, and the pattern e: i, j.
//
// A one-hot operand has an entry for each index of its *leading* labels, which so need no arrays. In
// "btv,bt,vd->bd", b and t lead, and one array on the axes b and t holds v. The other factors keep these
// labels. Its `entry` has size 1, and only marks the factor 1, which a pass needs if it has no other.
#pragma once

#include "core/expression.h"
#include "core/step.h"

namespace fasteinsum {

struct Pattern {
  int entry;      // the label that numbers the entries
  Labels labels;  // the leading ones, and then one for each array of indices
  Sizes sizes;    // of those labels. For leading ones, the arrays' shape counts instead.
  // The first array says instead where each index's entries begin, and then where the last ones end.
  bool is_compressed;
  int leading = 0;

  int arrays() const { return labels.size() - leading; }
  bool leads_with(int label) const { return std::count(labels.begin(), labels.begin() + leading, label) > 0; }
  bool has(int label) const { return label == entry || ranges::count(labels, label) > 0; }
  int64_t count_entries(const int64_t* sizes_by_label) const;
};

// Its operands are the factors, one for each term, and then the arrays of each pattern. All the axes of one
// label have one size. A result that lies on a pattern has that pattern's `entry`.
struct SparseExpression {
  std::vector<Labels> terms;
  Labels output;
  std::vector<Pattern> patterns;
  bool is_one_step = false;  // a pass over its one pattern, or without any a dense step
  bool is_gradient = false;  // which may write a sparse operand out, as the cotangent of an intermediate

  size_t operand_count() const;
  int label_count() const;
  bool is_in_patterns(int label) const;

  // As a list of integers, for torch's operators and Python. A list that is none is a Mistake.
  std::vector<int64_t> packed() const;
  static SparseExpression unpacked(std::span<const int64_t> words);
};

// A factor's gradient has the cotangent in that factor's place. Its output lacks the labels that the factor
// alone has, along which it is constant.
SparseExpression gradient_expression(const SparseExpression& expression, int factor);

constexpr Element working_type(Element of_factor) { return is_half(of_factor) ? Element::F32 : of_factor; }

// One step of a sparse call.
struct SparseStage {
  SparseExpression expression;
  std::vector<int> operands;  // the call's count from 0, and each stage's result takes the next number
  Sizes strides = {};         // of its result
};

// How a tensor lies in memory.
struct Layout {
  Labels term;
  Sizes strides;
  Element type;

  int64_t stride_of(int label) const;
};

// result = sum(product of the factors), over a pattern's entries and the other labels that the result lacks.
// Gather, scatter and the gradient of stored values are all this. It has any number of factors, so that no
// intermediate has to grow with the entries. Their count comes with each run, in Context::sizes.
struct Pass {
  Pattern pattern;
  std::vector<Layout> factors, indices;
  Layout result;
  Sizes sizes;  // by label. The count of entries is a likely one.
  Semiring semiring = Semiring::Plain;
  bool may_copy = true;     // a factor, into a better layout
  bool is_checked = false;  // for range
  // Of the first factors. They are written in place of the result, which then has no axes.
  std::vector<Layout> gradients = {};

  // Without gaps, with the entries outermost, so that no stride depends on their count. `inner` may be -1.
  Sizes dense_strides(const Labels& term, int inner) const;
};

inline constexpr char kIndexOutOfRange[] =
    "a sparse or one-hot operand has an index that is out of range, or row pointers that are out of order";

}  // namespace fasteinsum
