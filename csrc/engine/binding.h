// What planning asks of the binding that a call came through: the one for tensors, or the one for arrays.
#pragma once

#include "core/plan.h"
#include "engine/request.h"

namespace fasteinsum {

struct Advice {
  std::vector<Path> paths;  // of which the cheapest is kept
  Element type;             // the one that torch gives
};

struct Slicing {
  Path path;
  std::vector<Cut> cuts;
};

// A plan that may need too much memory, for the search in python/fasteinsum/_order/slices.py.
struct MemoryProblem {
  struct Costs {
    double flops;
    Footprint memory;
  };

  std::string_view equation;  // for messages, and empty for a part of a call
  const Expression& expression;
  std::span<const Operand> operands;
  const Request& request;
  const OriginalSteps& original;
  Slicing first;
  bool may_reorder;
  std::function<Costs(const Slicing&)> measure;
};

// Of python/fasteinsum/_order/sparse.py. Factors count from 0, and each step's result takes the next number.
struct OrderedStep {
  std::vector<int> inputs;
  std::vector<int> patterns;  // that it is a pass over. Several are one-hot, with the same leading labels.
  Labels output;
};

// Which orders to avoid, of those that multiply rows that no entry picks. As in _order/sparse.py.
enum class Avoid { None, WhereCheap, All };

struct SparseOrder {
  std::vector<OrderedStep> steps;
  std::vector<int> exposed;  // the factors whose rows are multiplied even if no entry picks them
};

class Binding {
 public:
  // The questions for Python, which parses equations and proposes paths. The first two throw a Mistake if the
  // call is one.
  virtual Expression parse(std::string_view equation, std::span<const Operand> operands) const = 0;
  virtual Advice advise(std::string_view equation, std::span<const Operand> operands, const Order& order,
                        bool native) const = 0;
  virtual Path torchs_path(std::string_view equation, std::span<const Operand> operands) const = 0;
  // Empty unless NumPy's einsum with `optimize` would end with a step on two operands.
  virtual Path numpys_path(std::string_view equation, std::span<const Operand> operands) const = 0;
  // Raises if the request's limit cannot be kept.
  virtual Slicing find_slices(const MemoryProblem& problem) const = 0;
  // The steps of a sparse call, whose intermediates have at most this many elements in all. It throws a
  // Mistake if there are none.
  virtual SparseOrder order_steps(const SparseExpression& expression, const Sizes& label_sizes,
                                  double most_elements, Avoid avoid) const = 0;
  // Adds the settings that the advice on an automatic order depends on. True if they leave the search to us.
  virtual bool add_search_settings(Key& key) const = 0;

  // The ways of the operands' library.
  virtual Sizes usual_strides(const Plan& plan, std::span<const Operand> operands, const Sizes& label_sizes,
                              const Request& request) const = 0;
  virtual bool adds_to_zero(const Expression&, std::span<const Operand>, const Spelling& spelling) const {
    return spelling.adds_to_zero;
  }
  // Fills in what the original of a plan in stages would save, and whether it is the faster.
  virtual void study_original(Plan&, std::span<const Operand>, const Request&) const {}

  // What runs the steps.
  virtual bool runs_natively(Hardware) const { return true; }
  virtual std::unique_ptr<const Device> device_for(const Request& request) const = 0;
  virtual void add_device_settings(Key&, const Request&) const {}

 protected:
  ~Binding() = default;
};

}  // namespace fasteinsum
