#include "torch/triton/tuning.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/allocation.h"
#include "torch/devices.h"

namespace fasteinsum::triton {
namespace {

using py::literals::operator""_a;

py::handle chooser;

template <class T>
T field(py::handle record, const char* name) {
  return record.attr(name).cast<T>();
}

py::dict record_of(const Step& step) {
  py::list dims;
  for (const Dim& dim : step.dims) dims.append(py::dict("size"_a = dim.size, "strides"_a = dim.stride));
  return py::dict("dims"_a = dims, "dtype"_a = scalar_type_of(step.element[kResult]), "unary"_a = step.unary,
                  "conjugated"_a = step.conjugated,
                  "may_cut_sum"_a = allows_split_sums(step.element[kResult]));
}

Step step_from(py::handle record) {
  Step step;
  step.element.fill(element_of(field<at::ScalarType>(record, "dtype")).value());
  step.unary = field<bool>(record, "unary");
  step.conjugated = field<std::array<bool, 2>>(record, "conjugated");
  for (py::handle dim : record.attr("dims"))
    step.dims.push_back({field<int64_t>(dim, "size"), field<Offsets>(dim, "strides")});
  return step;
}

Driver driver_from(py::handle record) {
  const auto address = [&](const char* name) { return field<uintptr_t>(record, name); };
  return {
      address("context"),    address("get_context"), address("push_context"),        address("pop_context"),
      address("get_device"), address("get_stream"),  address("get_streams_context"), address("launch")};
}

KernelCall call_from(py::handle record) {
  const auto count = [&](const char* name) { return field<unsigned>(record, name); };
  return {field<uintptr_t>(record, "function"),
          count("programs"),
          count("pieces"),
          count("threads"),
          count("shared_bytes"),
          field<Sizes>(record, "numbers"),
          field<int>(record, "null_pointers")};
}

std::optional<Recipe> recipe_from(py::handle record) {
  if (record.is_none()) return std::nullopt;
  Recipe recipe = {field<std::string>(record, "name"),
                   driver_from(record.attr("driver")),
                   {},
                   field<int64_t>(record, "partial_bytes")};
  for (py::handle call : record.attr("calls")) recipe.calls.push_back(call_from(call));
  return recipe;
}

}  // namespace

void start_tuning(py::object choose) {
  chooser = choose.release();
  ++switches().tuning_epoch;
}

std::optional<Recipe> choose_recipe(const Step& step, c10::Device device, bool may_tune) {
  const GilHold held;
  return recipe_from(owned(try_calling(chooser, record_of(step), device, allows_tf32(), may_tune)));
}

py::cpp_function bind_step(py::handle step, py::handle recipe, c10::Device device) {
  const Gpu gpu(lowering_for(hardware_of(device.type())), [&](const Step&) { return recipe_from(recipe); });
  const std::shared_ptr<const Task> task = gpu.compile(step_from(step));
  return py::cpp_function([task](const at::Tensor& left, const at::Tensor& right, const at::Tensor& result) {
    const Buffer operands[] = {{nullptr, &left}, {nullptr, &right}};
    task->run(operands, {nullptr, &result}, {});
  });
}

}  // namespace fasteinsum::triton
