#include "arrays/entry.h"

#include <numeric>

#include "arrays/numpy.h"
#include "cpu/processor.h"
#include "engine/host.h"
#include "platform/system.h"

namespace fasteinsum::arrays {
namespace {

// By label, how far apart an operand's elements lie. It is 0 where they do not vary.
Sizes distances_of(const Labels& term, const Operand& operand, int label_count) {
  Sizes strides(label_count);
  for (size_t axis = 0; axis < term.size(); ++axis)
    strides[term[axis]] += operand.sizes[axis] == 1 ? 0 : operand.strides[axis];
  for (int64_t& stride : strides) stride = std::abs(stride);
  return strides;
}

// NumPy's iterator sorts the labels by the operands' strides. Outermost first.
Labels iteration_order(const Expression& expression, std::span<const Operand> operands) {
  std::vector<Sizes> distances;
  for (size_t i = 0; i < operands.size(); ++i)
    distances.push_back(distances_of(expression.terms[i], operands[i], expression.label_count));
  // 1 if every operand that has both labels has `moving` further inside, 0 if none has both, and otherwise
  // -1.
  const auto compare = [&](int moving, int other) {
    int verdict = 0;
    for (const Sizes& distance : distances) {
      if (distance[moving] == 0 || distance[other] == 0) continue;
      if (distance[other] <= distance[moving]) return -1;
      verdict = 1;
    }
    return verdict;
  };
  Labels order(expression.label_count);
  std::iota(order.begin(), order.end(), 0);
  for (auto moving = order.rbegin() + 1; moving != order.rend(); ++moving) {
    auto place = moving;
    for (auto other = moving; other != order.rbegin();) {
      const int verdict = compare(*moving, *--other);
      if (verdict < 0) break;
      if (verdict > 0) place = other;
    }
    std::rotate(place, moving, moving + 1);
  }
  return order;
}

struct ArrayBinding final : PythonBinding {
  // What numpy.einsum gives with order="K".
  Sizes usual_strides(const Plan& plan, std::span<const Operand> operands, const Sizes&,
                      const Request&) const override {
    constexpr size_t kMostOperands = 64;  // NumPy's
    if (plan.sizes.size() < 2 || operands.size() > kMostOperands) return contiguous_strides(plan.sizes);
    const Labels order = iteration_order(*plan.expression, operands);
    Sizes strides(plan.sizes.size());
    int64_t stride = 1;
    for (auto label = order.rbegin(); label != order.rend(); ++label) {
      if (*label >= plan.expression->rank) continue;
      strides[*label] = stride;
      stride *= std::max<int64_t>(plan.sizes[*label], 1);
    }
    return strides;
  }

  // Our kernels whatever the switches say, since only they take negative strides.
  std::unique_ptr<const Device> device_for(const Request& request) const override {
    return std::make_unique<cpu::Processor>(host_machine().with_threads(request.threads), switches().forced);
  }
};

int (*find_blas_threads())() {
  for (const char* name : {"scipy_openblas_get_num_threads64_", "openblas_get_num_threads64_",
                           "openblas_get_num_threads", "MKL_Get_Max_Threads"}) {
    if (void* found = platform::find_symbol(name, &PyArray_Type)) return reinterpret_cast<int (*)()>(found);
  }
  return host_threads;
}

}  // namespace

const Binding& binding() {
  static const ArrayBinding kBinding;
  return kBinding;
}

int thread_count() {
  static const auto blas_threads = find_blas_threads();
  return std::min(host_threads(), blas_threads());
}

}  // namespace fasteinsum::arrays
