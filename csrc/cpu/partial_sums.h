// A sum over many short rows, such as "nc->c" for three colours, fills no vector. This takes several rows as
// one long row, and adds a small step that sums the parts.
#pragma once

#include "core/device.h"

namespace fasteinsum::cpu {

// Wherever that is cheaper. The intermediates must have their layouts.
void join_short_rows(Tree& tree, const Device& device);

}  // namespace fasteinsum::cpu
