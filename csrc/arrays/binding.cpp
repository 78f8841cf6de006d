#include "arrays/entry.h"

#include <numeric>

#include "arrays/numpy.h"
#include "cpu/processor.h"
#include "engine/host.h"

namespace fasteinsum::arrays {
namespace {

constexpr double kCyclesOfWaking = 1e5;  // work that pays for a thread that is asleep (Zen 5)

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
  Sizes usual_strides(const Plan& plan, std::span<const Operand> operands, const Sizes&,
                      const Request&) const override {
    return strides_in_kept_order(*plan.expression, operands, plan.sizes);
  }

  // Never ATen, whatever the switches say, since it takes no negative strides.
  std::unique_ptr<const Device> device_for(const Request& request) const override {
    cpu::Machine machine = machine_for_arrays(request.threads);
    machine.keep_to(request.memory_limit);
    const bool meets_blas = request.spelling.wakes_blas && request.threads > 1 && blas_spins();
    // One of its own threads that called the BLAS would wait for itself.
    const cpu::Pool borrowed = meets_blas && !blas_as_kernel(false) ? threads_of_blas() : nullptr;
    const bool shares_cores = meets_blas && !borrowed;
    if (borrowed) machine.pool = borrowed;
    if (shares_cores) {
      machine.pool = platform::run_and_sleep;
      machine.cycles_per_thread = kCyclesOfWaking;
    }
    return std::make_unique<cpu::Processor>(machine, switches().forced, blas_as_kernel(shares_cores));
  }
};

}  // namespace

cpu::Machine machine_for_arrays(int threads) {
  cpu::Machine machine = host_machine().with_threads(threads);
  machine.cycles_per_shared_byte = 0.1;  // measured on Zen 5
  return machine;
}

const Binding& binding() {
  static const ArrayBinding kBinding;
  return kBinding;
}

Sizes strides_in_kept_order(const Expression& expression, std::span<const Operand> operands,
                            const Sizes& sizes) {
  constexpr size_t kMostOperands = 64;  // NumPy's
  if (sizes.size() < 2 || operands.size() > kMostOperands) return contiguous_strides(sizes);
  const Labels order = iteration_order(expression, operands);
  Sizes strides(sizes.size());
  int64_t stride = 1;
  for (auto label = order.rbegin(); label != order.rend(); ++label) {
    if (*label >= expression.rank) continue;
    strides[*label] = stride;
    stride *= std::max<int64_t>(sizes[*label], 1);
  }
  return strides;
}

}  // namespace fasteinsum::arrays
