#include "runtime/plan.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <pthread.h>

#include <numeric>

#include "cpu/scratch.h"
#include "plan/torch_strides.h"
#include "runtime/host.h"
#include "runtime/tensors.h"

namespace fasteinsum {
namespace {

// A thread keeps an arena up to this size for its next call.
constexpr int64_t kKeptArenaBytes = 8 << 20;

void check_result_size(at::IntArrayRef sizes) {
  double elements = 1;
  for (int64_t size : sizes) elements *= std::max<int64_t>(size, 1);
  TORCH_CHECK_WITH(OutOfMemoryError, elements <= 0x1p58, "einsum: cannot allocate a result of shape ", sizes);
}

}  // namespace

void (*poll_interrupt)() = [] {};

void Request::add_to(Key& key) const {
  const int threads = device == c10::kCPU ? host_machine().threads : 0;
  key.add(int64_t(threads) << 32 | int(device) << 16 | (type ? int(*type) + 1 : 0) << 8 | int(layout) << 1 |
          stepwise);
  if (layout != Layout::Usual) key.add_all(strides);
}

Element common_type(std::span<const Operand> operands) {
  Element common = operands[0].type;
  for (const Operand& operand : operands) {
    if (operand.type != common)
      common = *element_of(c10::promoteTypes(scalar_type_of(common), scalar_type_of(operand.type)));
  }
  return common;
}

bool runs_natively(c10::DeviceType device) { return device == c10::kCPU && !switches().aten_on_cpu; }

Plan::Plan(std::shared_ptr<const Expression> shared, std::span<const Operand> operands, const Sizes& sizes,
           Path path, const Request& request, std::vector<PlanRow>* rows)
    : expression_(std::move(shared)),
      path_(std::move(path)),
      sizes_(sizes.begin(), sizes.begin() + expression_->rank),
      type_(request.type.value_or(common_type(operands))) {
  const Expression& expression = *expression_;
  is_view_ = operands.size() == 1 && expression.label_count == expression.rank && type_ == operands[0].type &&
             request.layout == Request::Layout::Usual;
  if (is_view_) return;
  check_result_size(sizes_);
  if (!request.strides.empty()) {
    strides_ = request.strides.vec();
  } else if (request.layout != Request::Layout::Usual) {
    strides_ = contiguous_strides(sizes_);
  } else {
    strides_ = torch_strides(expression, operands, sizes, path_);
  }
  if (request.stepwise) {
    plan_stages(operands);
  } else if (std::ranges::count(sizes, 0) == 0) {
    compile(grow_tree(expression, operands, sizes, path_, type_, strides_), request, rows);
  }
}

void Plan::plan_stages(std::span<const Operand> operands) {
  std::vector<Labels> labels = labels_along(*expression_, operands, path_);
  for (size_t i = 0; i < operands.size(); ++i) {
    // As the operand is once its diagonals are taken: each label where it first stood.
    labels[i].clear();
    for (int label : expression_->terms[i]) {
      if (!std::ranges::count(labels[i], label)) labels[i].push_back(label);
    }
  }
  Labels output(expression_->rank);
  std::iota(output.begin(), output.end(), 0);
  if (path_.empty()) stages_.push_back({renumbered({labels[0]}, output), {0, -1}});
  for (size_t i = 0; i < path_.size(); ++i) {
    const auto [left, right] = path_[i];
    stages_.push_back({renumbered({labels[left], labels[right]},
                                  i + 1 == path_.size() ? output : labels[operands.size() + i]),
                       path_[i]});
  }
}

void Plan::compile(Tree tree, const Request& request, std::vector<PlanRow>* rows) {
  tree.nodes[tree.root].fixed = request.layout != Request::Layout::Preferred;
  const bool single_step = int(tree.nodes.size()) == tree.inputs + 1;
  if (runs_natively(request.device) && !(single_step && has_matrix_unit_for(tree.step(tree.root)))) {
    const cpu::Machine machine = host_machine();
    const Pricing pricing = cpu::pricing_for(machine);
    choose_layouts(tree, pricing);
    rearrange_small_inputs(tree, pricing, machine.caches.l2 * 2);
    program_.emplace<cpu::Program>(tree, machine,
                                   cpu::ProgramOptions{true, switches().forced_candidate, rows});
  } else {
    const aten::DeviceTraits traits = aten::traits_of(switches().lower_as.value_or(request.device));
    choose_layouts(tree, aten::pricing_for(traits));
    program_.emplace<aten::Program>(tree, traits, rows);
  }
  for (const Axis& axis : tree.nodes[tree.root].axes) strides_[axis.label] = axis.stride;
}

double Plan::cycles() const {
  const auto* native = std::get_if<cpu::Program>(&program_);
  return native ? native->cycles() : std::numeric_limits<double>::infinity();
}

at::Tensor Plan::run(at::TensorList operands) const {
  at::Tensor result = allocate(sizes_, strides_, type_, operands[0].device());
  run_into(operands, result);
  return result;
}

void Plan::run_into(at::TensorList operands, const at::Tensor& result) const {
  for (const at::Tensor& operand : operands) check_storage(operand);
  if (const auto* native = std::get_if<cpu::Program>(&program_)) {
    c10::SmallVector<const void*, 8> inputs;
    for (const at::Tensor& operand : operands) inputs.push_back(operand.const_data_ptr());
    const int64_t bytes = native->arena_bytes();
    const bool keeps = bytes <= kKeptArenaBytes;
    const cpu::Scratch kept(cpu::Scratch::Intermediates, keeps ? bytes : 0);
    const at::Tensor owned = keeps ? at::Tensor() : allocate({bytes}, {1}, Element::U8, c10::kCPU);
    char* arena = keeps ? kept.data() : static_cast<char*>(owned.mutable_data_ptr());
    native->run({inputs.data(), result.mutable_data_ptr(), arena}, poll_interrupt);
  } else if (const auto* lowered = std::get_if<aten::Program>(&program_)) {
    lowered->run(operands, result, poll_interrupt);
  } else {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    result.zero_();
  }
}

Caches& caches() {
  // Never destroyed: other threads may still be running when the process exits.
  static Caches* const all = [] {
    // A child must not inherit a lock that a thread of its parent held.
    const auto lock = [] {
      std::lock(caches().expressions.mutex, caches().calls.mutex, caches().steps.mutex);
    };
    const auto unlock = [] {
      caches().expressions.mutex.unlock(), caches().calls.mutex.unlock(), caches().steps.mutex.unlock();
    };
    pthread_atfork(lock, unlock, unlock);
    return new Caches;
  }();
  return *all;
}

std::shared_ptr<const Plan> plan_step(const Expression& expression, at::TensorList tensors, const Path& path,
                                      const Request& request) {
  Key key;
  c10::SmallVector<Operand, 2> operands;
  key.add(expression.rank), key.add(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    key.add_all(expression.terms[i]);
    key.add_operand(operands.emplace_back(operand_of(tensors[i])));
  }
  for (const auto& pair : path) key.add_all(pair);
  request.add_to(key);
  return caches().steps.get(key, [&] {
    Sizes sizes;
    TORCH_CHECK(bind_sizes(expression, operands, sizes),
                "einsum: an operand changed its shape between steps");
    return std::make_shared<Plan>(std::make_shared<Expression>(expression), operands, sizes, path, request);
  });
}

}  // namespace fasteinsum
