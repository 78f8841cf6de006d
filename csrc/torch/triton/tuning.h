// Asks the tuner in python/fasteinsum/_triton, whose records name every field.
#pragma once

#include "python/gil.h"
#include "torch/triton/launcher.h"

namespace fasteinsum::triton {

// The reference is never dropped.
void start_tuning(py::object choose);

// A proven way to run a step on a GPU. Only if `may_tune` does the tuner try new ones.
std::optional<Recipe> choose_recipe(const Step& step, c10::Device device, bool may_tune);

// A function of (left, right, result) that runs the step by a recipe, or without one through ATen.
py::cpp_function bind_step(py::handle step, py::handle recipe, c10::Device device);

}  // namespace fasteinsum::triton
