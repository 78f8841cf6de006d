// An expression bound to sizes, strides and dtypes, and compiled for one device. Immutable; holds no tensor.
#pragma once

#include <ATen/core/Tensor.h>

#include <variant>

#include "aten/program.h"
#include "cpu/program.h"
#include "runtime/cache.h"

namespace fasteinsum {

struct Request {
  enum class Layout : uint8_t {
    Usual,      // what torch gives on the same path
    Exact,      // `strides`, or contiguous if there are none
    Preferred,  // the same, unless another layout is much cheaper
  };
  c10::DeviceType device;
  std::optional<Element> type = std::nullopt;  // if not the operands' common type
  Layout layout = Layout::Usual;
  at::IntArrayRef strides = {};
  bool stepwise = false;  // autograd and autocast need every intermediate as a tensor

  void add_to(Key& key) const;
};

Element common_type(std::span<const Operand> operands);
bool runs_natively(c10::DeviceType device);

class Plan {
 public:
  // A step of a stepwise plan. Its operands count like those of a path.
  struct Stage {
    Expression expression;
    std::array<int, 2> operands;
  };

  // `sizes` are from bind_sizes. Fills `rows`, if given, with a description.
  Plan(std::shared_ptr<const Expression> expression, std::span<const Operand> operands, const Sizes& sizes,
       Path path, const Request& request, std::vector<PlanRow>* rows = nullptr);

  const Expression& expression() const { return *expression_; }
  const Path& path() const { return path_; }
  at::IntArrayRef sizes() const { return sizes_; }
  at::IntArrayRef strides() const { return strides_; }
  Element type() const { return type_; }
  // One operand and no sum: the result is a view, and there is nothing to run.
  bool is_view() const { return is_view_; }
  const std::vector<Stage>& stages() const { return stages_; }
  // What the CPU kernels are expected to take, or infinity if they do not run this plan.
  double cycles() const;
  bool is_native() const { return std::holds_alternative<cpu::Program>(program_); }

  // These know nothing of autograd.
  at::Tensor run(at::TensorList operands) const;
  void run_into(at::TensorList operands, const at::Tensor& result) const;

 private:
  void plan_stages(std::span<const Operand> operands);
  void compile(Tree tree, const Request& request, std::vector<PlanRow>* rows);

  std::shared_ptr<const Expression> expression_;
  Path path_;
  Sizes sizes_, strides_;
  Element type_;
  bool is_view_;
  std::vector<Stage> stages_;
  std::variant<std::monostate, cpu::Program, aten::Program> program_;  // none for an empty sum
};

struct Caches {
  Cache<Expression> expressions{1024};
  Cache<Plan> calls{2048};
  Cache<Plan> steps{2048};  // plans that a call needs besides its own: stages, gradients and out=
};

Caches& caches();

// The cached plan for a call that never passes through Python. The operands must fit the expression.
std::shared_ptr<const Plan> plan_step(const Expression& expression, at::TensorList operands, const Path& path,
                                      const Request& request);

// Set by the bindings: raises KeyboardInterrupt if Ctrl-C was pressed.
extern void (*poll_interrupt)();

}  // namespace fasteinsum
