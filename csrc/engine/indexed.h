// One pass over the entries of a sparse operand, as python/fasteinsum/_sparse/passes.py describes it.
#pragma once

#include "cpu/indexed.h"

namespace fasteinsum {

struct IndexedEquation {
  static constexpr int kEntry = -1;  // the label that numbers the entries

  Labels indexed;  // the label of each array of coordinates
  std::vector<Labels> terms;
  Labels output;
  Sizes sizes;  // by label
  Semiring semiring;
  bool may_copy;  // a factor, into a better layout
};

// A tensor at its address.
struct Addressed {
  Operand operand;
  char* data;
};

// It throws a Mistake unless the tensors fit the equation, so that no coordinate in range can lead outside
// them.
class IndexedCall {
 public:
  IndexedCall(const IndexedEquation& equation, bool is_compressed, std::span<const Addressed> indices,
              std::span<const Addressed> factors, const cpu::Machine& machine);

  double cycles() const { return cpu::price_indexed(step_, machine_); }
  void run(char* result, void (*poll)());

  // Of the result.
  Element type;
  Sizes sizes, strides;

 private:
  int64_t size_of(int label) const {
    return label == IndexedEquation::kEntry ? step_.entries : equation_.sizes[label];
  }
  void choose_inner_label();
  Sizes strides_with_inner_last(const Labels& term) const;
  cpu::IndexedTensor indexed(const Labels& term, std::span<const int64_t> its_strides, char* data) const;
  void copy_if_it_gains(size_t factor, std::vector<std::unique_ptr<char[]>>& copies);

  const IndexedEquation& equation_;
  const std::span<const Addressed> factors_;
  const cpu::Machine machine_;
  Labels dense_;
  std::optional<int> inner_;
  cpu::IndexedStep step_;
};

}  // namespace fasteinsum
