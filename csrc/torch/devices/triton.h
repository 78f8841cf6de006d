// Launches kernels that Triton has compiled, with no Python, CUDA toolkit or CUDA header on the way.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <optional>

#include "python/gil.h"
#include "torch/devices/aten.h"

namespace fasteinsum::triton {

// python/fasteinsum/_triton/recipes.py makes these three, and says what each field is.
struct Driver {
  uintptr_t context, get_context, push_context, pop_context, get_device, get_stream, get_streams_context,
      launch;
};

struct KernelCall {
  uintptr_t function;
  unsigned programs, pieces, threads, shared_bytes;
  std::vector<int64_t> numbers;
  int null_pointers;
};

struct Recipe {
  std::string name;
  Driver driver;
  std::vector<KernelCall> calls;
  int64_t partial_bytes;
};

// A buffer's object is an at::Tensor.
class Launcher final : public Task {
 public:
  // The `fallback` runs the step where a tensor does not start at a multiple of 16 bytes, as the kernels
  // assume, and in any context but the device's primary one, where they were loaded.
  Launcher(Recipe recipe, bool unary, std::unique_ptr<const Task> fallback);

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override;
  StepReport report() const override;

 private:
  void launch(const KernelCall& call, std::array<const void*, 3> tensors, void* stream) const;

  Recipe recipe_;
  bool unary_;
  std::unique_ptr<const Task> fallback_;
};

// ATen, except for the steps that a recipe has been proven on.
class Gpu final : public aten::Library {
 public:
  using Chooser = std::function<std::optional<Recipe>(const Step&)>;
  Gpu(const aten::DeviceTraits& traits, Chooser choose) : Library(traits), choose_(std::move(choose)) {}

  std::unique_ptr<const Task> compile(const Step& step) const override;

 private:
  Chooser choose_;
};

// Asks the tuner in python/fasteinsum/_triton, whose records name every field.
// The reference is never dropped.
void start_tuning(py::object choose);

// A proven way to run a step on a GPU. Only if `may_tune` does the tuner try new ones.
std::optional<Recipe> choose_recipe(const Step& step, c10::Device device, bool may_tune);

// A function of (left, right, result) that runs the step by a recipe, or without one through ATen.
py::cpp_function bind_step(py::handle step, py::handle recipe, c10::Device device);

}  // namespace fasteinsum::triton
