// Cutting labels into slices, and numbering those.
#pragma once

#include "core/expression.h"

namespace fasteinsum {

// A label, and the size of its slices.
struct Cut {
  int label;
  int64_t extent;
};

// All the slices of some cuts. The last slice along a label may be shorter, so slices come in several shapes.
// With i of size 10 cut into 4s, and then j of size 6 into 3s:
//
//   slice    0     1     2     3     4     5
//   i       0-3   4-7   8-9   0-3   4-7   8-9
//   j       0-2   0-2   0-2   3-5   3-5   3-5
//   shape    0     0     1     0     0     1
class SliceGrid {
 public:
  // The first cut moves fastest. `sizes` are by label.
  SliceGrid(std::vector<Cut> cuts, const Sizes& sizes);

  const std::vector<Cut>& cuts() const { return cuts_; }
  int64_t count() const { return count_; }
  int64_t count_along(size_t cut) const { return counts_[cut]; }
  double whole_slices() const;  // that would hold as much

  int shapes() const { return shapes_; }
  Sizes sizes_in(int shape) const;

  // Calls found(cut, start) with the slice's first index along each cut, and returns its shape.
  template <class Found>
  int locate(int64_t slice, const Found& found) const {
    int shape = 0;
    for (size_t cut = 0; cut < cuts_.size(); slice /= counts_[cut++]) {
      const int64_t index = slice % counts_[cut];
      if (index == counts_[cut] - 1) shape |= shape_bits_[cut];
      found(cut, index * cuts_[cut].extent);
    }
    return shape;
  }

 private:
  std::vector<Cut> cuts_;
  Sizes sizes_, counts_;
  std::vector<int> shape_bits_;  // for each cut whose last slice is shorter, and otherwise 0
  int64_t count_ = 1;
  int shapes_ = 1;
};

// Summed labels have the highest numbers, so in this order the slices of one sum follow each other.
std::vector<Cut> with_sums_first(std::span<const Cut> cuts);

}  // namespace fasteinsum
