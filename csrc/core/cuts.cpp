#include "core/cuts.h"

#include "core/dims.h"

namespace fasteinsum {

SliceGrid::SliceGrid(std::vector<Cut> cuts, const Sizes& sizes) : cuts_(std::move(cuts)), sizes_(sizes) {
  constexpr int kMostShapes = 1 << 12;
  for (const auto& [label, extent] : cuts_) {
    const int64_t count = counts_.emplace_back(ceil_div(sizes[label], extent));
    shapes_ += shape_bits_.emplace_back(sizes[label] % extent ? shapes_ : 0);
    if (shapes_ > kMostShapes) throw Mistake("too many labels are cut into unequal slices");
    if (double(count_) * count > 0x1p58) throw Mistake("there would be more than 2^58 slices");
    count_ *= count;
  }
}

double SliceGrid::whole_slices() const {
  double slices = 1;
  for (const auto& [label, extent] : cuts_) slices *= double(sizes_[label]) / extent;
  return slices;
}

Sizes SliceGrid::sizes_in(int shape) const {
  Sizes sizes = sizes_;
  for (size_t cut = 0; const auto& [label, extent] : cuts_)
    sizes[label] = shape & shape_bits_[cut++] ? sizes_[label] % extent : extent;
  return sizes;
}

std::vector<Cut> with_sums_first(std::span<const Cut> cuts) {
  std::vector<Cut> sorted(cuts.begin(), cuts.end());
  ranges::sort(sorted, std::greater(), &Cut::label);
  return sorted;
}

}  // namespace fasteinsum
