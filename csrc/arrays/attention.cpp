#include "arrays/attention.h"

#include <pybind11/stl.h>

#include <numeric>

#include "arrays/entry.h"
#include "arrays/operands.h"
#include "engine/advice.h"
#include "engine/attention.h"
#include "engine/host.h"
#include "engine/results.h"
#include "python/signals.h"

namespace fasteinsum::arrays {
namespace {

// With a contiguous result, whose shape it also gives.
std::pair<Attention, Sizes> attention_of(std::string_view equation, std::span<const Operand> operands,
                                         const AttentionOptions& options) {
  const auto expression = parse(binding(), equation, operands);
  Sizes sizes = sizes_of_attention(*expression, operands);
  Attention node(*expression, sizes, operands[0].type, options);
  for (size_t i = 0; i < operands.size(); ++i)
    node.place(Attention::Tensor(i), expression->terms[i], operands[i]);
  sizes.resize(expression->rank);
  check_result_size(sizes);
  Labels output(sizes.size());
  std::iota(output.begin(), output.end(), 0);
  node.place(Attention::kOutput, output, {{node.type}, sizes, contiguous_strides(sizes)});
  return {std::move(node), std::move(sizes)};
}

py::object attend(std::string_view equation, const py::tuple& operands, std::optional<double> scale,
                  int causal) {
  return with_einsum_errors([&] {
    Arrays arrays;
    if (!suits_processor() || !arrays.take(items_of(operands.ptr())) || arrays.obstacle())
      throw Mistake("the kernels of attention cannot read these arrays");
    arrays.read();
    auto [node, shape] = attention_of(equation, arrays.operands, {scale, causal});
    py::object result = allocate_result(shape, contiguous_strides(shape), PyArray_DESCR(arrays.all()[0]));
    if (ranges::count(shape, 0)) return result;
    Buffer tensors[Attention::kTensors];
    ranges::copy(arrays.buffers, tensors);
    tensors[Attention::kOutput] = {PyArray_BYTES(as_array(result))};
    const AttentionCall call(std::move(node), machine_for_arrays(thread_count()));
    GilRelease gil;
    if (call.cycles() >= kCyclesOfLongWork) gil.release();
    call.run(tensors, spellings::kOwnOnArrays, poll_signals);
    return result;
  });
}

py::dict describe_attention(std::string_view equation,
                            const std::vector<std::tuple<Sizes, Sizes, std::string>>& outlines, int causal,
                            int threads) {
  using py::literals::operator""_a;
  return with_einsum_errors([&] {
    std::vector<Operand> operands;
    for (const auto& [sizes, strides, dtype] : outlines)
      operands.push_back({{element_named(dtype).value()}, sizes, strides});
    const StepReport report = AttentionCall(attention_of(equation, operands, {.causal = causal}).first,
                                            host_machine().with_threads(threads))
                                  .report();
    return py::dict("kernel"_a = report.kernel, "copied_bytes"_a = report.copied_bytes,
                    "scratch_bytes"_a = report.scratch_bytes, "cycles"_a = report.sharing.cycles,
                    "threads"_a = report.sharing.threads, "busiest"_a = report.sharing.busiest);
  });
}

}  // namespace

void define_attention(py::module_& module) {
  module.def("attention", attend);
  module.def("describe_attention", describe_attention);
  module.def("attention_role", [](std::vector<Labels> terms, int rank, int label) {
    return int(role_of({std::move(terms), rank, 0}, label));
  });
}

}  // namespace fasteinsum::arrays
