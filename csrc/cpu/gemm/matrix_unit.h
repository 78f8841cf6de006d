// Whether this process may use Intel's matrix unit.
#pragma once

namespace fasteinsum::cpu {

// The first call asks the system for it, and checks a tile of each type against the vector kernel.
bool has_working_matrix_unit();

}  // namespace fasteinsum::cpu
