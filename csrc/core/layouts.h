// Chooses how each intermediate lies in memory, by what it costs the step that writes it and the one that
// reads it.
#pragma once

#include "core/device.h"

namespace fasteinsum {

struct Pricing {
  const Device& device;
  int64_t least_products;  // in a step, for comparing layouts to pay
  double copy_byte;        // the price of moving one byte to another layout later

  double price(const Step& step) const { return device.price(step); }
};

// A root that is not fixed leaves its strides only for a gain that would pay for copying it back.
void choose_layouts(Tree& tree, const Pricing& pricing);

// Adds a step that rearranges an input to suit its partner, wherever that is cheaper.
void rearrange_inputs(Tree& tree, const Pricing& pricing, int64_t most_bytes);

// Where the result's strides would slow the last step, lets it write another order, which a copy then
// permutes.
void rearrange_result(Tree& tree, const Pricing& pricing, int64_t most_bytes);

}  // namespace fasteinsum
