// Finds a call's plan in the cache, or makes it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "core/plan.h"
#include "device/triton/launcher.h"
#include "torch/cache.h"

namespace fasteinsum {

// The `optimize` option.
struct Order {
  enum { LeftToRight, Strategy, Steps } kind = Strategy;
  std::string_view strategy = "auto";
  std::vector<int64_t> steps = {};  // in opt_einsum's format: each one's length, and its positions

  bool is_automatic() const { return kind == Strategy && strategy == "auto"; }
};

// What the caller wants of the result.
struct Request {
  enum class Layout : uint8_t {
    Usual,      // what torch gives on the same path
    NumPy,      // what NumPy gives
    Exact,      // `strides`, or contiguous if there are none
    Preferred,  // the same, unless another layout is much cheaper
  };
  c10::Device device;
  std::optional<Element> type = std::nullopt;  // if not the one that torch gives
  Layout layout = Layout::Usual;
  at::IntArrayRef strides = {};
  bool in_stages = false;
  int mapped = 0;  // how many leading axes of the result are vmap's
  Semiring semiring = Semiring::Plain;
  bool scaled = false;
  bool is_described = false;  // and will not run
  int array_threads = 0;      // if not 0, the operands are arrays, and this many threads may run
};

// The one door to Python, which parses equations and picks paths. The bindings implement it.
class Interpreter {
 public:
  struct Advice {
    Expression expression;
    std::vector<Path> paths;  // of which the cheapest is kept
    bool contiguous;          // the result is to be so
    Element type;
  };
  // Throws a Mistake if the call is one.
  virtual Advice consult(std::string_view equation, std::span<const Operand> operands, const Order& order,
                         bool native) = 0;
  // Adds the settings that the advice on an automatic order depends on. True if they leave the search to us.
  virtual bool add_settings(Key& key) = 0;
  // A proven way to run a step on a GPU. Only if `may_tune` does it try new ones.
  virtual std::optional<triton::Recipe> choose_recipe(const Step& step, c10::Device device,
                                                      bool may_tune) = 0;
  using Original = std::function<at::Tensor(at::TensorList)>;  // what torch would have run
  // Runs a call that came through torch's dispatcher, and records it in the open profiles.
  virtual at::Tensor observe(std::string_view equation, at::TensorList operands,
                             c10::function_ref<at::Tensor()> call, Original original) = 0;
  // Throws if Ctrl-C was pressed.
  virtual void poll() = 0;

  std::atomic<bool> is_observing = false;

 protected:
  ~Interpreter() = default;
};

extern Interpreter* interpreter;

using SharedPlan = std::shared_ptr<const Plan>;

// Counts as one hit or miss.
SharedPlan plan_call(std::string_view equation, std::span<const Operand> operands, const Order& order,
                     const Request& request);
// The same past the cache, with a description.
SharedPlan describe_call(std::string_view equation, std::span<const Operand> operands, const Order& order,
                         const Request& request, std::vector<PlanRow>& rows);
// Only the operands' ranks matter, so their sizes may be symbolic.
std::shared_ptr<const Expression> parse(std::string_view equation, at::TensorList operands);
// For what a call needs besides its own plan: stages, gradients and out=. The operands must fit.
SharedPlan plan_part(const Expression& expression, std::span<const Operand> operands, const Path& path,
                     const Request& request);

CacheInfo cache_info();
void clear_caches();

}  // namespace fasteinsum
