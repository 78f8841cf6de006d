#include "cpu/program.h"

#include "cpu/arena.h"
#include "cpu/costs.h"
#include "cpu/scratch.h"
#include "cpu/workers.h"

namespace fasteinsum::cpu {
namespace {

constexpr int64_t kGrainsPerWorker = 8;
constexpr double kCyclesWorthAPoll = 1e5, kCyclesBetweenPolls = 1e8;
constexpr int64_t kMostStepsPriced = 1 << 13;  // bounds the search for slices in a very long contraction

Choice choose_or_force(const Step& step, const Machine& machine, int forced) {
  const std::optional<Choice> choice = forced < 0 ? std::nullopt : price_candidate(step, machine, forced);
  return choice ? *choice : choose(step, machine);
}

}  // namespace

// Each thread takes whole slices through all the member steps.
struct Program::Sliced {
  struct Cut {
    int64_t count;
    std::vector<int64_t> byte_strides;  // of each input, and last of the result
  };
  std::vector<Place> inputs;
  std::vector<Cut> cuts;              // innermost first
  std::optional<Program> full, last;  // `last` is for a shorter slice at the end of the innermost cut
  int64_t count;
  int workers;

  Sliced(const Tree& tree, const Slicing& slicing, const std::vector<Place>& places, Machine machine,
         ProgramOptions options)
      : count(slicing.count(tree)), workers(std::min<int64_t>(machine.threads, count)) {
    std::vector<int> tensors = slicing.inputs;
    for (int input : tensors) inputs.push_back(places[input]);
    tensors.push_back(slicing.members[0]);
    for (auto cut = slicing.cuts.rbegin(); cut != slicing.cuts.rend(); ++cut) {
      cuts.push_back({ceil_div(tree.sizes[cut->label], cut->extent), {}});
      for (int tensor : tensors) {
        cuts.back().byte_strides.push_back(tree.nodes[tensor].stride_of(cut->label) * cut->extent *
                                           bytes_of(tree.nodes[tensor].type));
      }
    }
    machine.threads = 1, options.may_slice = false;
    const auto [label, extent] = slicing.cuts.back();
    full.emplace(slicing.slice(tree, extent, machine), machine, options);
    options.rows = nullptr;
    if (const int64_t rest = tree.sizes[label] % extent)
      last.emplace(slicing.slice(tree, rest, machine), machine, options);
  }

  void run_slice(const Memory& memory, char* result, int64_t slice) const {
    thread_local std::vector<const void*> pointers;
    const Program& program = last && slice % cuts[0].count == cuts[0].count - 1 ? *last : *full;
    pointers.clear();
    for (const Place& input : inputs) pointers.push_back(input.in(memory));
    for (const Cut& cut : cuts) {
      const int64_t index = slice % cut.count;
      slice /= cut.count;
      for (size_t i = 0; i < inputs.size(); ++i)
        pointers[i] = static_cast<const char*>(pointers[i]) + index * cut.byte_strides[i];
      result += index * cut.byte_strides.back();
    }
    const Scratch arena(Scratch::SliceIntermediates, program.arena_bytes());
    program.run({pointers.data(), result, arena.data()}, [] {});
  }

  void run(const Memory& memory, char* result, void (*poll)()) const {
    const int64_t round = workers * std::max<int64_t>(1, kCyclesBetweenPolls / full->cycles());
    for (int64_t first = 0; first < count; first += round) {
      if (first > 0) poll();
      share(std::min(round, count - first), workers, workers * kGrainsPerWorker,
            [&](int64_t, int64_t begin, int64_t end) {
              for (int64_t slice = begin; slice < end; ++slice) run_slice(memory, result, first + slice);
            });
    }
  }
};

Program::Program(const Tree& tree, const Machine& machine, const ProgramOptions& options) {
  std::vector<int> order = tree.order();
  std::map<int, Slicing> slicings;
  if (options.may_slice && order.size() > 1) {
    std::vector<bool> absorbed(tree.nodes.size());
    int64_t priced = 0;
    for (auto node = order.rbegin(); node != order.rend() && priced < kMostStepsPriced; ++node) {
      if (absorbed[*node]) continue;
      std::optional<Slicing> slicing = find_slicing(tree, *node, machine, priced);
      if (!slicing) continue;
      for (int member : slicing->members) absorbed[member] = member != *node;
      slicings.emplace(*node, std::move(*slicing));
    }
    std::erase_if(order, [&](int node) { return absorbed[node]; });
  }

  std::optional<Arena> arena;  // most programs have one step, and need none
  if (order.size() > 1) arena.emplace();
  const auto arena_size = [&] { return arena ? arena->size() : 0; };
  std::vector<Place> places(tree.nodes.size());
  for (int input = 0; input < tree.inputs; ++input) places[input] = {Place::Input, input};
  const auto release = [&](int node) {
    if (node >= tree.inputs) arena->release(places[node].at, tree.bytes(node));
  };
  instructions_.reserve(order.size());
  for (int index : order) {
    const Node& node = tree.nodes[index];
    Instruction& instruction = instructions_.emplace_back();
    instruction.result = places[index] =
        index == tree.root ? Place{Place::Result} : Place{Place::InArena, arena->take(tree.bytes(index))};
    if (index != tree.root) cycles_ += round_trip(tree.bytes(index), machine);
    if (const auto slicing = slicings.find(index); slicing != slicings.end()) {
      const size_t first_row = options.rows ? options.rows->size() : 0;
      const Sliced& sliced =
          *(instruction.sliced = std::make_unique<Sliced>(tree, slicing->second, places, machine, options));
      cycles_ += sliced.count * sliced.full->cycles();
      for (int input : slicing->second.inputs) release(input);
      for (size_t i = first_row; options.rows && i < options.rows->size(); ++i) {
        PlanRow& row = (*options.rows)[i];
        row.slices = sliced.count, row.copied_bytes *= sliced.count, row.scratch_bytes *= sliced.workers;
        row.live_bytes = arena_size() + row.live_bytes * sliced.workers;
      }
      continue;
    }
    const Step step = tree.step(index);
    const Kernel& kernel =
        instruction.kernel.emplace(step, machine, choose_or_force(step, machine, options.forced_candidate));
    cycles_ += kernel.cycles();
    instruction.left = places[node.left];
    if (node.right >= 0) instruction.right = places[node.right];
    release(node.left), release(node.right);
    if (!options.rows) continue;
    PlanRow& row = options.rows->emplace_back(row_for(tree, index, kernel.report()));
    if (step.unary && row.batch_m_n_k[3] == 1) row.copied_bytes = step.bytes(kResult);
    row.live_bytes = arena_size();
  }
  arena_bytes_ = arena_size();
}

Program::Program(Program&&) = default;
Program::~Program() = default;

char* Program::Place::in(const Memory& memory) const {
  switch (kind) {
    case Input: return static_cast<char*>(const_cast<void*>(memory.inputs[at]));
    case Result: return static_cast<char*>(memory.result);
    case InArena: return memory.arena + at;
    default: return nullptr;
  }
}

void Program::run(const Memory& memory, void (*poll)()) const {
  double since_poll = 0;
  for (const Instruction& instruction : instructions_) {
    if (since_poll >= kCyclesWorthAPoll) poll(), since_poll = 0;
    if (instruction.sliced) {
      instruction.sliced->run(memory, instruction.result.in(memory), poll);
      since_poll += instruction.sliced->count * instruction.sliced->full->cycles();
    } else {
      instruction.kernel->run(instruction.left.in(memory), instruction.right.in(memory),
                              instruction.result.in(memory));
      since_poll += instruction.kernel->cycles();
    }
  }
}

}  // namespace fasteinsum::cpu
