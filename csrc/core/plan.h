// An expression bound to sizes, strides and dtypes. Once cached, it never changes, and it holds no tensor.
#pragma once

#include <optional>

#include "core/program.h"

namespace fasteinsum {

// One step that is a call of its own. Its operands count like those of a path.
struct Stage {
  Expression expression;
  std::array<int, 2> operands;
};

// How the original library would differentiate a call. Programs lean on what it saves.
struct OriginalSteps {
  Path path;
  std::vector<bool> reads_in_place;  // for each operand: its step takes a view of it, and not a copy or a sum
  bool is_faster = false;            // so it should run the call
};

struct Plan {
  std::shared_ptr<const Expression> expression;
  Path path;
  Sizes sizes, strides;  // of the result
  Element type;
  Element working_type = type;  // of the intermediates
  Semiring semiring = Semiring::Plain;
  bool scaled = false;

  // A plan runs whole, as a program, or in stages, whose results autograd and autocast can see.
  // With neither, all that it takes is a view of its operand.
  std::optional<Program> program = {};
  std::vector<Stage> stages = {};
  OriginalSteps original = {};  // only with stages

  // `label_sizes` are from bind_sizes. Unless `strides_are_fixed`, much cheaper ones may replace them.
  void compile(std::span<const Operand> operands, const Sizes& label_sizes, const Device& device,
               bool strides_are_fixed, std::vector<PlanRow>* rows);
  void split_into_stages(std::span<const Operand> operands);
  bool is_view() const { return !program && stages.empty(); }
};

}  // namespace fasteinsum
