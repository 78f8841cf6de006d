// Changes to a tree that save our kernels time.
#pragma once

#include "core/device.h"

namespace fasteinsum::cpu {

// Takes out of a tree the conversions that our kernels can do without.
// Wherever it is cheaper, a step reads two narrow integers as they are, or a real operand beside a complex
// one.
void skip_conversions(Tree& tree, const Device& device);

// A sum over many short rows, such as "nc->c" for three colours, fills no vector. This takes several rows as
// one long row, and adds a small step that sums the parts.
// Wherever that is cheaper. The intermediates must have their layouts.
void join_short_rows(Tree& tree, const Device& device);

}  // namespace fasteinsum::cpu
