// An expression bound to sizes, strides and dtypes. Once cached, it never changes, and it holds no tensor.
#pragma once

#include <optional>

#include "core/program.h"

namespace fasteinsum {

// How far a plan may depart from the original's steps. Each departure is checked for range.
enum class Leeway : uint8_t {
  None,       // in a second run, after one that has left the range of its dtype
  EarlySums,  // the path is given, but an operand may be summed before it meets one that is expanded
  Any,
};

// One or more steps that are a call of their own, with one node for autograd.
struct Stage {
  Expression expression;
  std::vector<int> operands;  // the call's count from 0, and each stage's result takes the next number
  Path path;                  // the original's, among these operands
};

// How the function that a call stands in for would run it.
struct OriginalSteps {
  bool is_known = false;  // or it has no way to run the call, or takes no steps
  Path path;
  // For each operand, whether autograd saves a view of it, and not a copy or nothing. Programs lean on that.
  std::vector<bool> saves_view;
  // Its last step has no sum, so a zero takes its sign from that step's factors. Otherwise every zero is +0.
  bool ends_in_product = false;
  bool is_faster = false;  // so it should run the call
};

struct Plan {
  std::shared_ptr<const Expression> expression;
  Path path;
  Sizes sizes, strides;  // of the result
  Element type;
  Semiring semiring = Semiring::Plain;
  bool scaled = false;
  OriginalSteps original;
  bool checks_range = false;  // since its steps are not the original's

  int64_t memory_limit = INT64_MAX;
  std::vector<Cut> cuts;     // which save memory
  bool keeps_limit = false;  // narrowly, so that spare pages would count against it

  // A plan runs as one program, or in stages, whose results autograd and autocast can see.
  // With neither, all that it takes is a view of its operand.
  std::optional<Program> program;
  std::vector<Stage> stages;
  Leeway leeway = Leeway::Any;             // of each stage
  std::vector<SparseStage> sparse_stages;  // that the program of a sparse call is made of

  mutable std::atomic<bool> has_run = false;  // for the statistics alone

  bool is_view() const { return !program && stages.empty(); }
};

}  // namespace fasteinsum
