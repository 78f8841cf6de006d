#include "torch/devices/triton.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/binding.h"
#include "torch/tensors.h"

namespace fasteinsum::triton {
namespace {

constexpr uintptr_t kAlignment = 16;

template <class... Arguments>
void call_driver(const char* name, uintptr_t function, Arguments... arguments) {
  const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  TORCH_CHECK(status == 0, "einsum: ", name, " failed with status ", status);
}

// Such as a green context, which has only some of the device's multiprocessors.
bool is_in_another_context(const Driver& driver, c10::Device device, uintptr_t current, void* stream) {
  if (current != 0 && current != driver.context) {
    int its_device = -1;
    call_driver("cuCtxGetDevice", driver.get_device, &its_device);
    if (its_device == std::max<int>(device.index(), 0)) return true;
  }
  uintptr_t of_stream = driver.context;  // the default stream is that of whichever context is current
  if (stream) call_driver("cuStreamGetCtx", driver.get_streams_context, stream, &of_stream);
  return of_stream != driver.context;
}

bool has_kernels_for(const Step& step) {
  const Element type = step.element[kResult];
  return type >= Element::F16 && type <= Element::C64 && step.element[kLeft] == type && step.repeats.once() &&
         !step.scaled && step.semiring == Semiring::Plain;
}

}  // namespace

Launcher::Launcher(Recipe recipe, bool unary, std::unique_ptr<const Task> fallback)
    : recipe_(std::move(recipe)), unary_(unary), fallback_(std::move(fallback)) {
  cycles = fallback_->cycles;
}

void Launcher::run(const Buffer* operands, const Buffer& result, const Context& context) const {
  const auto tensor = [](const Buffer& buffer) -> const at::Tensor& {
    return *static_cast<const at::Tensor*>(buffer.object);
  };
  const std::array<const void*, 3> tensors = {tensor(operands[0]).const_data_ptr(),
                                              tensor(operands[!unary_]).const_data_ptr(),
                                              tensor(result).mutable_data_ptr()};
  const bool is_slice = operands[0].offset || operands[!unary_].offset || result.offset;
  if (is_slice || ranges::any_of(tensors, [](const void* start) {
        return reinterpret_cast<uintptr_t>(start) % kAlignment;
      }))
    return fallback_->run(operands, result, context);

  // The tensors' device need not be the current one, and a new thread such as autograd's has no context at
  // all.
  const Driver& driver = recipe_.driver;
  const c10::Device device = tensor(result).device();
  uintptr_t current = 0;
  void* stream = nullptr;
  call_driver("finding the current stream", driver.get_stream, int32_t(device.index()), &stream);
  call_driver("cuCtxGetCurrent", driver.get_context, &current);
  if (is_in_another_context(driver, device, current, stream))
    return fallback_->run(operands, result, context);
  const bool switches = current != driver.context;
  if (switches) call_driver("cuCtxPushCurrent", driver.push_context, driver.context);
  const auto restore = c10::make_scope_exit([&] {
    if (switches) reinterpret_cast<int (*)(uintptr_t*)>(driver.pop_context)(&current);
  });

  if (recipe_.calls.size() == 1) return launch(recipe_.calls[0], tensors, stream);
  const at::Tensor partials = allocate({recipe_.partial_bytes}, {1}, Element::U8, device);
  const void* sums = partials.mutable_data_ptr();
  launch(recipe_.calls[0], {tensors[kLeft], tensors[kRight], sums}, stream);
  launch(recipe_.calls[1], {sums, sums, tensors[kResult]}, stream);
}

void Launcher::launch(const KernelCall& call, std::array<const void*, 3> tensors, void* stream) const {
  static_assert(std::endian::native == std::endian::little,
                "a 32-bit parameter is read from the start of its number");
  const void* const null = nullptr;
  c10::SmallVector<const void*, 96> parameters = {&tensors[0], &tensors[1], &tensors[2]};
  for (const int64_t& number : call.numbers) parameters.push_back(&number);
  parameters.append(call.null_pointers, &null);
  call_driver("cuLaunchKernel", recipe_.driver.launch, call.function, call.programs, call.pieces, 1u,
              call.threads, 1u, 1u, call.shared_bytes, stream, parameters.data(),
              static_cast<void**>(nullptr));
}

StepReport Launcher::report() const {
  return {recipe_.name, 0, recipe_.partial_bytes, int64_t(recipe_.calls.size())};
}

std::unique_ptr<const Task> Gpu::compile(const Step& step) const {
  std::optional<Recipe> recipe = has_kernels_for(step) ? choose_(step) : std::nullopt;
  return recipe ? std::make_unique<Launcher>(std::move(*recipe), step.unary, Library::compile(step))
                : Library::compile(step);
}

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
