#include "torch/triton/launcher.h"

#include <c10/util/ScopeExit.h>

#include "torch/allocation.h"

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

}  // namespace fasteinsum::triton
