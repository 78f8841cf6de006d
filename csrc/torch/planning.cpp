#include "torch/planning.h"

#include <pthread.h>

#include "device/devices.h"
#include "device/host.h"
#include "device/tensors.h"
#include "torch/strides.h"

namespace fasteinsum {
namespace {

constexpr size_t kMostOperandsRounded = 8;  // among more, the roundings of their sizes add up

struct Caches {
  Cache<Expression> expressions{1024};
  Cache<Interpreter::Advice> advice{1024};
  Cache<Plan> calls{2048}, parts{2048};
};

Caches& caches() {
  // Never destroyed: other threads may still be running when the process exits.
  static Caches* const all = [] {
    // A child must not inherit a lock that a thread of its parent held.
    const auto lock = [] {
      std::lock(caches().expressions.mutex, caches().advice.mutex, caches().calls.mutex,
                caches().parts.mutex);
    };
    const auto unlock = [] {
      caches().expressions.mutex.unlock(), caches().advice.mutex.unlock(), caches().calls.mutex.unlock(),
          caches().parts.mutex.unlock();
    };
    pthread_atfork(lock, unlock, unlock);
    return new Caches;
  }();
  return *all;
}

void add_to(Key& key, const Request& request) {
  key.add(request.array_threads ? -request.array_threads : settings_of(request.device));
  key.add(int64_t(request.mapped) << 32 | uint8_t(request.device.index()) << 22 |
          int(request.device.type()) << 16 | (request.type ? int(*request.type) + 1 : 0) << 8 |
          int(request.semiring) << 4 | request.scaled << 3 | int(request.layout) << 1 | request.in_stages);
  if (request.layout >= Request::Layout::Exact) key.add_all(request.strides);
}

Element common_type(std::span<const Operand> operands) {
  Element common = operands[0].type;
  for (const Operand& operand : operands) {
    if (operand.type != common)
      common = *element_of(c10::promoteTypes(scalar_type_of(common), scalar_type_of(operand.type)));
  }
  return common;
}

// Whether there is no path to pick, and torch's dtype is the common one whatever the equation.
bool needs_no_advice(std::span<const Operand> operands, const Sizes& sizes, const Order& order,
                     const Request& request) {
  if (operands.size() > 2 || !(order.kind == Order::LeftToRight || order.is_automatic())) return false;
  const Element common = common_type(operands);
  const auto differs = [&](const Operand& operand) { return operand.type != common; };
  return request.type || (common >= Element::I64 &&
                          !(std::ranges::any_of(operands, differs) && std::ranges::count(sizes, 0)));
}

void check_result_size(at::IntArrayRef sizes) {
  double elements = 1;
  for (int64_t size : sizes) elements *= std::max<int64_t>(size, 1);
  TORCH_CHECK_WITH(OutOfMemoryError, elements <= 0x1p58, "einsum: cannot allocate a result of shape ", sizes);
}

// Those of an `out` of the wrong shape do not, which its owner learns from the plan.
bool fit(at::IntArrayRef strides, const Sizes& sizes) {
  return std::ranges::equal(strides, sizes,
                            [](int64_t stride, int64_t size) { return stride != 0 || size <= 1; });
}

Sizes strides_for(const Plan& plan, std::span<const Operand> operands, const Sizes& sizes,
                  const Request& request) {
  if (request.layout == Request::Layout::NumPy) return numpy_strides(*plan.expression, operands, sizes);
  if (request.layout != Request::Layout::Usual)
    return fit(request.strides, plan.sizes) ? request.strides.vec() : contiguous_strides(plan.sizes);
  return request.mapped ? mapped_strides(*plan.expression, operands, sizes, plan.path, request.mapped)
                        : torch_strides(*plan.expression, operands, sizes, plan.path);
}

std::unique_ptr<const Device> device_of(const Request& request) {
  if (request.array_threads) return device_for_arrays(request.array_threads);
  return device_for(request.device, [&request](const Step& step) {
    return interpreter->choose_recipe(step, request.device, !request.is_described);
  });
}

// torch keeps its permuted copies for backward, and permutes a cotangent once for both gradients. Our steps
// would each copy anew, which only pays where they are known to be faster.
bool torch_may_copy_less(const Plan& staged, std::span<const Operand> operands, const Sizes& sizes,
                         const Request& request) {
  if (operands.size() != 2 || runs_natively(request.device.type())) return false;
  Plan plan = {staged.expression, staged.path, staged.sizes, staged.strides, staged.type};
  const aten::DeviceTraits traits = lowering_for(request.device.type());
  const auto is_usual = [&](const Operand& operand) { return operand.type == plan.type && !operand.negated; };
  if (traits.least_gain == 1 || may_use_triton(request.device.type()) ||
      request.layout != Request::Layout::Usual || is_integer(plan.type) ||
      plan.expression->label_count > 52 || !std::ranges::all_of(operands, is_usual))
    return false;
  std::vector<PlanRow> rows;
  plan.compile(operands, sizes, aten::Library(traits), true, &rows);
  const auto has_sum = [](const PlanRow& row) { return row.terms.size() == 3 && row.batch_m_n_k[3] > 1; };
  const auto is_one_call = [](const PlanRow& row) { return row.launches == 1; };
  return std::ranges::any_of(rows, has_sum) &&
         !(std::ranges::all_of(rows, is_one_call) && plan.strides == contiguous_strides(plan.sizes));
}

SharedPlan make_plan(std::shared_ptr<const Expression> expression, std::span<const Operand> operands,
                     const Sizes& sizes, Path path, const Request& request,
                     std::vector<PlanRow>* rows = nullptr) {
  const int rank = expression->rank;
  const bool only_reorders = operands.size() == 1 && expression->label_count == rank;
  auto plan = std::make_shared<Plan>(Plan{std::move(expression),
                                          std::move(path),
                                          Sizes(sizes.begin(), sizes.begin() + rank),
                                          {},
                                          request.type.value_or(common_type(operands)),
                                          request.semiring,
                                          request.scaled});
  if (only_reorders && request.layout < Request::Layout::Exact && plan->type == operands[0].type)
    return plan;  // a view
  check_result_size(plan->sizes);
  plan->strides = strides_for(*plan, operands, sizes, request);
  if (request.in_stages) {
    plan->split_into_stages(operands);
    plan->stages[0].is_left_to_torch = torch_may_copy_less(*plan, operands, sizes, request);
  } else {
    plan->compile(operands, sizes, *device_of(request), request.layout != Request::Layout::Preferred, rows);
  }
  return plan;
}

template <class Consult>
std::shared_ptr<const Expression> cached_expression(std::string_view equation,
                                                    std::span<const Operand> operands,
                                                    const Consult& consult) {
  Key key;
  key.add_text(equation);
  for (const Operand& operand : operands) key.add(operand.sizes.size());
  return caches().expressions.get(key, [&] { return std::make_shared<Expression>(consult().expression); });
}

// Sizes that round alike share their paths, so a program whose sizes keep changing seldom needs Python. The
// paths are those of the rounded sizes, whichever came first. Nothing if the search is not ours.
std::shared_ptr<const Interpreter::Advice> advice_for_similar(std::string_view equation,
                                                              std::span<const Operand> operands) {
  constexpr int64_t kSmall = 4096;  // elements, for which asking takes longer than a worse path does
  const auto is_small = [](const Operand& operand) {
    return std::accumulate(operand.sizes.begin(), operand.sizes.end(), 1.0, std::multiplies()) <= kSmall;
  };
  const int bits_kept = std::ranges::all_of(operands, is_small) ? 2 : 3;
  Key key;
  if (!interpreter->add_settings(key)) return nullptr;
  key.add_text(equation);
  c10::SmallVector<at::DimVector, kMostOperandsRounded> rounded;
  for (const Operand& operand : operands) {
    at::DimVector& sizes = rounded.emplace_back(operand.sizes.begin(), operand.sizes.end());
    for (int64_t& size : sizes) size &= -int64_t(std::bit_floor(uint64_t(size >> (bits_kept - 1) | 1)));
    key.add(int(operand.type)), key.add_all(sizes);
  }
  return caches().advice.get(key, [&] {
    std::vector<Operand> similar(operands.begin(), operands.end());
    for (size_t i = 0; i < similar.size(); ++i) similar[i].sizes = rounded[i];
    return std::make_shared<Interpreter::Advice>(interpreter->consult(equation, similar, {}, true));
  });
}

SharedPlan make_plan(std::string_view equation, std::span<const Operand> operands, const Order& order,
                     Request request, std::vector<PlanRow>* rows) {
  const bool native = request.array_threads || runs_natively(request.device.type());
  const bool may_share = native && order.is_automatic() && operands.size() <= kMostOperandsRounded;
  const auto consult = [&](const Order& by) {
    return std::make_shared<Interpreter::Advice>(interpreter->consult(equation, operands, by, native));
  };
  std::shared_ptr<const Interpreter::Advice> advice;
  const auto expression = cached_expression(equation, operands, [&] {
    return may_share ? *consult({Order::LeftToRight}) : *(advice = consult(order));
  });
  Sizes sizes;
  const bool agree = bind_sizes(*expression, operands, sizes);
  if (agree && needs_no_advice(operands, sizes, order, request))
    return make_plan(expression, operands, sizes, Path(operands.size() - 1, {0, 1}), request, rows);

  if (agree && may_share) advice = advice_for_similar(equation, operands);
  if (!advice) advice = consult(order);
  const std::vector<Path>& paths = advice->paths;
  if (advice->contiguous && request.layout == Request::Layout::Usual) request.layout = Request::Layout::Exact;
  if (!request.type) request.type = advice->type;
  if (paths.size() == 1) return make_plan(expression, operands, sizes, paths[0], request, rows);
  Request whole = request;
  whole.in_stages = false;  // only a program has a price
  SharedPlan best;
  for (const Path& path : paths) {
    SharedPlan plan = make_plan(expression, operands, sizes, path, whole);
    if (!best || plan->program->cycles() < best->program->cycles()) best = std::move(plan);
  }
  return request.in_stages || rows ? make_plan(expression, operands, sizes, best->path, request, rows) : best;
}

}  // namespace

Interpreter* interpreter = nullptr;

SharedPlan plan_call(std::string_view equation, std::span<const Operand> operands, const Order& order,
                     const Request& request) {
  Key key;
  key.add_text(equation);
  key.add(operands.size() << 2 | order.kind);
  if (order.kind == Order::Strategy) key.add_text(order.strategy);
  if (order.kind == Order::Steps) key.add_all(order.steps);
  if (operands.size() > 2 && order.is_automatic()) interpreter->add_settings(key);
  add_to(key, request);
  for (const Operand& operand : operands) key.add_operand(operand);
  return caches().calls.get(key, [&] { return make_plan(equation, operands, order, request, nullptr); });
}

SharedPlan describe_call(std::string_view equation, std::span<const Operand> operands, const Order& order,
                         const Request& request, std::vector<PlanRow>& rows) {
  return make_plan(equation, operands, order, request, &rows);
}

std::shared_ptr<const Expression> parse(std::string_view equation, at::TensorList tensors) {
  int64_t rank = 0;
  for (const at::Tensor& tensor : tensors) rank = std::max(rank, tensor.dim());
  const at::DimVector ones(rank, 1);
  c10::SmallVector<Operand, 4> operands;
  for (const at::Tensor& tensor : tensors)
    operands.push_back({{ones.data(), size_t(tensor.dim())}, {}, Element::F32, false, false});
  return cached_expression(equation, operands, [&] {
    return interpreter->consult(equation, operands, {Order::LeftToRight}, false);
  });
}

SharedPlan plan_part(const Expression& expression, std::span<const Operand> operands, const Path& path,
                     const Request& request) {
  Key key;
  key.add(expression.rank), key.add(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) key.add_all(expression.terms[i]), key.add_operand(operands[i]);
  for (const auto& pair : path) key.add_all(pair);
  add_to(key, request);
  return caches().parts.get(key, [&] {
    Sizes sizes;
    TORCH_CHECK(bind_sizes(expression, operands, sizes),
                "einsum: an operand changed its shape between steps");
    return make_plan(std::make_shared<Expression>(expression), operands, sizes, path, request);
  });
}

CacheInfo cache_info() { return caches().calls.info(); }

void clear_caches() {
  caches().expressions.clear(), caches().advice.clear(), caches().calls.clear(), caches().parts.clear();
}

}  // namespace fasteinsum
