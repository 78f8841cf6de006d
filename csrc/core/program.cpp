#include "core/program.h"

#include "core/program_builder.h"
#include "core/slices.h"

namespace fasteinsum {
namespace {

constexpr double kCyclesWorthAPoll = 1e5;
constexpr size_t kUsualOperands = 4;

}  // namespace

Program::Program(const Tree& tree, const Device& device, std::vector<PlanRow>* rows) {
  ProgramBuilder builder(tree.inputs, device, rows);
  builder.add_tree(tree);
  *this = builder.finish();
}

Program::Program(std::unique_ptr<const Task> task, int inputs, bool is_addressed)
    : is_addressed_(is_addressed), needs_{.of_tasks = task->memory}, cycles_(task->cycles) {
  std::vector<Place> places(inputs + 1, {Place::Result, 0, {}, 0, 0});
  for (int input = 0; input < inputs; ++input) places[input] = {Place::Input, input, {}, 0, 0};
  instructions_.push_back({std::move(task), std::move(places)});
}

Program::Program(std::unique_ptr<const Slices> slices, double cycles)
    : slices_(std::move(slices)),
      is_addressed_(slices_->programs(0).slice.is_addressed()),
      needs_(slices_->needs()),
      cycles_(cycles) {}

Program::Program() = default;
Program::Program(Program&&) = default;
Program& Program::operator=(Program&&) = default;
Program::~Program() = default;

void Program::list_kernels(std::vector<std::string>& names) const {
  if (slices_) return slices_->programs(0).slice.list_kernels(names);
  for (const Instruction& instruction : instructions_) instruction.task->list_kernels(names);
}

void Program::run(const Buffer* inputs, const Buffer& result, Workspace& workspace,
                  const Context& context) const {
  if (slices_) return slices_->run(inputs, result, workspace, context, 0, slices_->grid().count());
  double since_poll = 0;
  for (const auto& [task, places] : instructions_) {
    if (since_poll >= kCyclesWorthAPoll) {
      if (context.should_stop()) return;
      since_poll = 0;
    }
    Buffer few[kUsualOperands + 1];
    std::vector<Buffer> many(places.size() > std::size(few) ? places.size() : 0);
    Buffer* const buffers = many.empty() ? few : many.data();
    for (Buffer* buffer = buffers; const Place& place : places) {
      *buffer++ = place.kind == Place::Input    ? inputs[place.index]
                  : place.kind == Place::Result ? result
                                                : workspace.find(place);
    }
    task->run(buffers, buffers[places.size() - 1], context);
    for (const Place& place : std::span(places).first(places.size() - 1)) {
      if (place.is_last_use) workspace.release(place);
    }
    since_poll += task->cycles;
  }
}

}  // namespace fasteinsum
