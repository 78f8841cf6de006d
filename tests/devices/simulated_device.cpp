// Makes a torch that is built for no GPU believe in a CUDA, MPS or XPU device. Its memory and its kernels are
// the CPU's, but autograd, autocast and the dispatcher treat its tensors as the device's. It counts the
// kernels that run, and as MPS it has the faults that csrc/torch/devices/traits.cpp guards against.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {

c10::DeviceType simulated_type;
c10::DispatchKey simulated_key;
std::string launches;  // a line for each: the operator's name, and the bytes that it has copied

c10::Device simulated_device() { return {simulated_type, 0}; }

// What the device has: memory, one stream, and no events.

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* start = bytes > 0 ? aligned_alloc(64, (bytes + 63) / 64 * 64) : nullptr;
    if (start) memset(start, 255, bytes);  // NaN, so that reading what was never written shows
    return {start, start, free, simulated_device()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} memory;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return simulated_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return simulated_device(); }
  c10::Device exchangeDevice(c10::Device) const override { return simulated_device(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, simulated_device());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, c10::DeviceIndex) const noexcept override {}
};

// Autograd asks which accelerator was built. torch has made its empty hooks by now, so they are replaced in
// place.
template <class Hooks>
void claim_to_be_built(const Hooks& present) {
  struct Built final : Hooks {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    void init() const override {}
  };
  new (const_cast<Hooks*>(&present)) Built;
}

// The limits and faults of MPS.

void check_dtype(at::ScalarType type) {
  TORCH_CHECK_TYPE(simulated_type != c10::kMPS || (type != at::kDouble && type != at::kComplexDouble),
                   "simulated MPS has no float64");
}

// The arguments are those of mm, bmm, addmm or baddbmm, in any of their forms.
bool mps_gets_it_wrong(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  const bool adds = schema.name().find("add") != std::string::npos;
  const at::Tensor a = arguments[adds].toTensor(), b = arguments[adds + 1].toTensor();
  const bool is_batched = a.dim() == 3, has_out = schema.arguments().back().is_out(),
             is_in_place = schema.name().ends_with('_');
  const int64_t terms = a.size(-1);
  if (a.numel() == 0 || b.numel() == 0) return false;
  if (a.is_conj() || b.is_conj()) return true;
  if (terms >= 32767 && a.size(-2) >= 16 && b.size(-1) >= 16 && !a.is_complex()) return true;
  if (a.is_complex() && ((is_batched && terms > 2048) || !a.is_contiguous() || !b.is_contiguous()))
    return true;
  // When exactly this one strikes is not known. Here it takes many matrices, and no thin ones.
  if (is_batched && a.size(0) >= 256 && std::min({terms, a.size(1), b.size(2)}) >= 16 &&
      (a.stride(0) == 0 || b.stride(0) == 0))
    return true;
  if (adds && is_batched && arguments[3].toScalar().equal(0) &&
      arguments[0].toTensor().isnan().any().item<bool>())
    return true;
  if (!has_out && !is_in_place) return false;
  const at::Tensor out = (has_out ? arguments.back() : arguments[0]).toTensor();
  return !out.is_contiguous() || (has_out && out.storage_offset() != 0);
}

bool is_product(const std::string& name) {
  for (const char* stem : {"aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"}) {
    if (name == stem || name == std::string(stem) + "_") return true;
  }
  return false;
}

// A real device copies a matrix that is neither row-major nor column-major before its BLAS sees it.
void note_copies_for_blas(c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor() || argument.toTensor().dim() < 2) continue;
    const at::Tensor& matrix = argument.toTensor();
    const auto runs_along = [&](int inner, int outer) {
      return (matrix.size(inner) == 1 || matrix.stride(inner) == 1) &&
             (matrix.size(outer) == 1 || matrix.stride(outer) >= matrix.size(inner));
    };
    if (!runs_along(-1, -2) && !runs_along(-2, -1))
      launches += "copy_ " + std::to_string(matrix.nbytes()) + "\n";
  }
}

// How an operator runs: the CPU's kernel gets tensors of its own on the same memory.

at::Tensor seen_on(const at::Tensor& tensor, c10::Device device) {
  auto* kept = new c10::Storage(tensor.storage());
  c10::DataPtr data(
      kept->mutable_data(), kept, [](void* storage) { delete static_cast<c10::Storage*>(storage); }, device);
  c10::Storage storage({}, kept->nbytes(), std::move(data),
                       device.is_cpu() ? c10::GetCPUAllocator() : &memory, true);
  const c10::DispatchKeySet keys(device.is_cpu() ? c10::DispatchKey::CPU : simulated_key);
  at::Tensor seen = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  seen.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  seen._set_conj(tensor.is_conj());
  seen._set_neg(tensor.is_neg());
  return seen;
}

class Visit {
 public:
  explicit Visit(std::string name) : name_(std::move(name)) {}

  void move_to_cpu(c10::IValue& argument) {
    if (argument.isTensor()) {
      argument = on_cpu(argument.toTensor());
    } else if (argument.isDevice()) {
      argument = c10::Device(c10::kCPU);
    } else if (argument.isTensorList()) {
      std::vector<at::Tensor> tensors = argument.toTensorVector();
      for (at::Tensor& tensor : tensors) tensor = on_cpu(tensor);
      argument = tensors;
    } else if (argument.isOptionalTensorList()) {
      c10::List<std::optional<at::Tensor>> tensors;
      for (std::optional<at::Tensor> tensor : argument.toOptionalTensorList().vec())
        tensors.push_back(tensor ? std::optional(on_cpu(*tensor)) : tensor);
      argument = tensors;
    }
  }

  at::Tensor back_on_device(const at::Tensor& result) const {
    for (const auto& [given, seen] : moved_) {
      if (!seen.is_same(result)) continue;
      c10::TensorImpl* const out = given.unsafeGetTensorImpl();  // which the kernel may have resized
      if (result.storage().data() != out->storage().data())
        out->set_storage_keep_dtype(seen_on(result, simulated_device()).storage());
      if (result.sizes() != out->sizes() || result.strides() != out->strides())
        out->set_sizes_and_strides(result.sizes(), result.strides(), result.storage_offset());
      return given;
    }
    if (name_ == "aten::copy_") return result;  // a copy to the CPU
    check_dtype(result.scalar_type());
    return seen_on(result, simulated_device());
  }

 private:
  at::Tensor on_cpu(const at::Tensor& tensor) {
    if (tensor.defined() && !tensor.is_cpu())
      return moved_.emplace_back(tensor, seen_on(tensor, c10::kCPU)).second;
    const bool may_mix = name_ == "aten::copy_" || name_.find("index") != std::string::npos;
    TORCH_CHECK(!tensor.defined() || tensor.dim() == 0 || may_mix, name_,
                ": a CPU tensor among the device's");
    return tensor;
  }

  const std::string name_;
  std::vector<std::pair<at::Tensor, at::Tensor>> moved_;  // as it was given, and on the CPU
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string name = schema.name();
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  Visit visit(name);
  for (size_t i = first; i < stack->size(); ++i) visit.move_to_cpu((*stack)[i]);
  const c10::ArrayRef<c10::IValue> arguments(stack->data() + first, count);
  if (is_product(name)) note_copies_for_blas(arguments);
  const bool is_strided_sum = name == "aten::sum" && !arguments[0].toTensor().is_contiguous();
  launches += name.substr(6) + (is_strided_sum ? "_strided " : " ") +
              std::to_string(name == "aten::copy_" ? arguments[0].toTensor().nbytes() : 0) + "\n";
  const bool goes_wrong =
      simulated_type == c10::kMPS && is_product(name) && mps_gets_it_wrong(schema, arguments);

  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  if (goes_wrong) (*stack)[first].toTensor().fill_(77);
  for (size_t i = first; i < stack->size(); ++i) {
    c10::IValue& result = (*stack)[i];
    if (result.isTensor() && result.toTensor().defined()) result = visit.back_on_device(result.toTensor());
  }
}

// What cannot go to the CPU's kernels: new tensors, and views.

using Dtype = std::optional<at::ScalarType>;

at::Tensor empty(at::IntArrayRef sizes, Dtype type, std::optional<at::Layout>, std::optional<at::Device>,
                 std::optional<bool>, std::optional<at::MemoryFormat> format) {
  check_dtype(c10::dtype_or_default(type));
  return at::detail::empty_generic(sizes, &memory, c10::DispatchKeySet(simulated_key),
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, Dtype type,
                         std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  check_dtype(c10::dtype_or_default(type));
  return at::detail::empty_strided_generic(sizes, strides, &memory, c10::DispatchKeySet(simulated_key),
                                           c10::dtype_or_default(type));
}

at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({int64_t(storage.nbytes() / tensor.itemsize())});
  return tensor;
}

// Never destroyed, since the dispatcher may be gone by then.
torch::Library& library_for(const char* space) {
  return *new torch::Library(torch::Library::IMPL, space, simulated_key, __FILE__, __LINE__);
}

}  // namespace

// Once in a process.
extern "C" void simulate(const char* name) {
  simulated_type = c10::Device(name).type();
  simulated_key = c10::computeDispatchKey(at::kFloat, at::kStrided, simulated_device());
  c10::impl::device_guard_impl_registry[size_t(simulated_type)].store(new Guard);
  c10::SetAllocator(simulated_type, &memory);
  if (simulated_type == c10::kMPS) claim_to_be_built(at::detail::getMPSHooks());
  if (simulated_type == c10::kCUDA) claim_to_be_built(at::detail::getCUDAHooks());
  if (simulated_type == c10::kXPU) claim_to_be_built(at::detail::getXPUHooks());
  library_for("aten")
      .impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("set_.source_Storage", set_storage)
      .impl("as_strided", at::native::as_strided_tensorimpl)
      .impl("view", at::native::view)
      .impl("unfold", at::native::unfold)
      .impl("_reshape_alias", at::native::_reshape_alias)
      .impl("view_as_real", at::native::view_as_real)
      .impl("view_as_complex", at::native::view_as_complex)
      .impl("copy_", torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  library_for("_").fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

// Those since it was last asked.
extern "C" const char* take_launches() {
  static std::string taken;
  return (taken = std::exchange(launches, {})).c_str();
}
