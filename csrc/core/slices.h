// The one loop over slices. It serves those that save memory (core/memory_slices.h), and those that keep
// intermediates in the cache (cpu/refinements/fusion.h).
#pragma once

#include "core/program.h"

namespace fasteinsum {

// How slices make up the result.
enum class Combining {
  // Each writes its own part, since no sum is cut.
  SideBySide,
  // The first slice of a run is stored, and each later one is added to it with beta = 1. So a thread that
  // runs a range of slices gets their total.
  OntoResult,
  // The slices of one sum are added up in three slots, each as large as their part of the result. The newest
  // lies in the middle, and is summed with the total on one side of it into the other side. That is an
  // ordinary step, so it serves every semiring. The last total is then stored.
  InSlots,
};

class Slices {
 public:
  // An operand or the result, with its stride along each of the grid's cuts.
  struct Tensor {
    Element type;
    Sizes strides;
  };
  // For the slices of one shape. The last two are for slots.
  struct Programs {
    Program slice, add = {}, store = {};
  };
  struct Slots {
    Element type;
    int64_t elements;       // of each
    int64_t slices_of_sum;  // which follow each other in the grid. A single one needs only one slot.
  };

  // The result is the last of the `tensors`.
  Slices(SliceGrid grid, std::vector<Tensor> tensors, std::vector<Programs> by_shape, Combining combining,
         Slots slots = {});

  // Runs the slices from `begin` to `end`, and returns early if the context says to stop.
  void run(const Buffer* inputs, const Buffer& result, Workspace& workspace, Context context, int64_t begin,
           int64_t end) const;

  const SliceGrid& grid() const { return grid_; }
  const Programs& programs(int shape) const { return by_shape_[shape]; }
  const Needs& needs() const { return needs_; }
  int64_t slot_bytes() const { return place_of_slots_.elements * bytes_of(slots_.type); }

 private:
  void run_in_slots(int64_t slice, const Programs& programs, std::span<const Buffer> parts,
                    Workspace& workspace, const Context& context) const;

  SliceGrid grid_;
  std::vector<Tensor> tensors_;
  std::vector<Programs> by_shape_;
  Combining combining_;
  Slots slots_;
  Place place_of_slots_ = {};
  Needs needs_;
};

}  // namespace fasteinsum
