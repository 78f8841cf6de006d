// A program that saves memory: it cuts some labels, and runs every step for one slice after another.
#pragma once

#include "core/program.h"

namespace fasteinsum {

// Adds a description to `rows`, if given.
Program program_in_slices(const Contraction& whole, std::span<const Cut> cuts, const Device& device,
                          std::vector<PlanRow>* rows);

}  // namespace fasteinsum
