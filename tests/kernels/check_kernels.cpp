// Random contractions through every kernel of every instruction set, against a naive loop. It needs no
// torch, so it runs under sanitizers and emulators. Each tensor is a heap block of its exact span.
#include <bit>
#include <cmath>
#include <complex>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <optional>
#include <random>
#include <set>
#include <thread>

#include "core/program.h"
#include "cpu/kernels/gemm/plan.h"
#include "cpu/processor.h"
#include "cpu/scratch.h"
#include "cpu/sets.h"
#include "platform/cores.h"
#include "platform/threads.h"

// In check_indexed.cpp.
bool check_indexed(int seed, const fasteinsum::cpu::Machine& machine);
bool check_gradients(int seed, const fasteinsum::cpu::Machine& machine);
bool check_direct(int seed, const fasteinsum::cpu::Machine& machine);
bool check_one_hot(int seed, const fasteinsum::cpu::Machine& machine);
bool check_zeros(int seed, fasteinsum::cpu::Machine machine);

namespace {

using namespace fasteinsum;
using Number = std::complex<double>;

#ifdef __SANITIZE_THREAD__
constexpr cpu::Pool run_workers = platform::run_on_own_threads;
#else
// One after another, and last first: a result must not depend on which worker runs when.
void run_workers(int workers, void (*work)(int64_t, int64_t, void*), void* context) {
  for (int worker = workers - 1; worker >= 0; --worker) work(worker, worker + 1, context);
}
#endif

std::mt19937 generator(0);
int between(int low, int high) { return low + generator() % (high - low + 1); }

template <class T>
T get(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

Number decode(Element type, const char* at) {
  switch (type) {
    case Element::Bool:
    case Element::U8: return get<uint8_t>(at);
    case Element::I8: return get<int8_t>(at);
    case Element::I16: return get<int16_t>(at);
    case Element::I32: return get<int32_t>(at);
    case Element::I64: return double(get<int64_t>(at));
    case Element::BF16: return std::bit_cast<float>(uint32_t(get<uint16_t>(at)) << 16);
    case Element::F16: {
      const int word = get<uint16_t>(at), exponent = word >> 10 & 31;
      return (word >> 15 ? -1 : 1) *
             std::ldexp((word & 1023) + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
    }
    case Element::F32: return get<float>(at);
    case Element::F64: return get<double>(at);
    case Element::C64: return Number(get<float>(at), get<float>(at + 4));
    default: return Number(get<double>(at), get<double>(at + 8));
  }
}

// -1, 0 or 1, so that every order of summation is exact.
void write_random(Element type, char* at) {
  const int value = between(type <= Element::U8 ? 0 : -1, 1);
  const auto put = [at](auto stored) { std::memcpy(at, &stored, sizeof stored); };
  switch (type) {
    case Element::F16: return put(uint16_t((value < 0) << 15 | (value != 0) * 0x3c00));
    case Element::BF16: return put(uint16_t((value < 0) << 15 | (value != 0) * 0x3f80));
    case Element::F32: return put(float(value));
    case Element::F64: return put(double(value));
    case Element::C64: return put(std::complex<float>(value, between(-1, 1)));
    case Element::C128: return put(Number(value, between(-1, 1)));
    default: std::memset(at, value < 0 ? 255 : 0, bytes_of(type)); *at = value;
  }
}

bool agrees(Element type, Semiring semiring, Number got, Number want) {
  if (semiring == Semiring::Log) return std::abs(got - want) <= (type == Element::F32 ? 1e-5 : 1e-10);
  if (type == Element::Bool) return got == double(want != 0.0);
  if (is_integer(type) && bytes_of(type) < 4)
    return int64_t(got.real() - want.real()) % (1 << 8 * bytes_of(type)) == 0;
  if (type == Element::F16 && std::abs(want) > 65000) return std::abs(got) > 65000;
  return std::abs(got - want) <= (is_half(type) ? std::abs(want) / 256 : 0);
}

// In order, the first label is the innermost. Otherwise axes are shuffled, padded and reversed at random.
enum class Axes { InOrder, Random, RandomOrExpanded };

struct Tensor {
  Labels labels;
  Sizes sizes, strides;
  Element type;
  std::vector<char> memory;
  int64_t first = 0;  // where in it the indices are all 0

  Tensor(Labels term, const Sizes& all_sizes, Element element, Axes axes)
      : labels(term), strides(term.size()), type(element) {
    std::vector<int> order(labels.size());
    std::iota(order.begin(), order.end(), 0);
    const bool is_random = axes != Axes::InOrder;
    if (is_random && between(0, 1)) std::shuffle(order.begin(), order.end(), generator);
    for (int label : labels) sizes.push_back(all_sizes[label]);
    int64_t stride = 1, span = 1;
    for (int axis : order) {
      stride += is_random && between(0, 7) == 0;
      strides[axis] = axes == Axes::RandomOrExpanded && between(0, 19) == 0 ? 0 : stride;
      stride *= strides[axis] ? sizes[axis] : 1;
      span += (sizes[axis] - 1) * strides[axis];
    }
    for (size_t axis = 0; is_random && axis < labels.size(); ++axis) {
      if (between(0, 9) != 0) continue;
      first += (sizes[axis] - 1) * strides[axis];
      strides[axis] *= -1;
    }
    memory.resize(span * bytes_of(type));
    for (int64_t i = 0; i < span; ++i) write_random(type, &memory[i * bytes_of(type)]);
  }

  int64_t offset(const Sizes& index) const {
    int64_t at = first;
    for (size_t axis = 0; axis < labels.size(); ++axis) at += index[labels[axis]] * strides[axis];
    return at;
  }
  Buffer buffer() const { return {const_cast<char*>(&memory[first * bytes_of(type)])}; }
  Number at(int64_t offset) const { return decode(type, &memory[offset * bytes_of(type)]); }
};

// The result has the first `rank` labels.
struct Example {
  std::vector<Labels> terms;
  int rank;
  Sizes sizes;
  Element stored = Element::F32, type = stored;
  Semiring semiring = Semiring::Plain;
  bool is_gram = false;
};

// Between them they reach every kernel, whatever the random cases happen to be with this standard library.
const Example kExamples[] = {
    {{{0, 2}, {2, 1}}, 2, {40, 6, 70}},
    {{{2, 0}, {2, 1}}, 2, {40, 6, 70}},
    {{{2, 0}, {1, 2}}, 2, {6, 40, 70}},
    {{{2, 0, 4}, {3, 1, 4}}, 4, {5, 6, 7, 8, 9}},        // with two labels of rows, and two of columns
    {{{2, 0}, {2, 1}}, 2, {32, 32, 64}, Element::BF16},  // on the matrix unit
    {{{0, 3, 1}, {0, 3, 2}}, 3, {16, 12, 12, 20}},       // grouped
    {{{2, 0}, {2, 1}}, 2, {8, 8, 4000}},                 // with a split sum
    {{{0}, {0}}, 0, {100000}},
    {{{0, 2}, {1, 2}}, 2, {48, 48, 128}, Element::F32, Element::F32, Semiring::Plain, true},  // symmetric
    {{{2, 1}, {3, 2}, {0, 3}}, 2, {2, 2000, 2, 24}},                                          // sliced
    {{{1, 0}, {1, 0}, {1, 0}}, 1, {96, 500}},  // also where the vectors are short
    {{{1, 0}}, 2, {40, 40}},                   // copies
    {{{1, 0}}, 2, {400, 3}, Element::U8},
    {{{0}}, 1, {100}, Element::I8, Element::F64},
    {{{0, 2}, {2, 1}}, 2, {9, 6, 7}, Element::I32, Element::I32, Semiring::MaxPlus},
};

struct Problem {
  Expression expression;
  Sizes sizes;
  std::vector<Tensor> inputs;
  std::vector<Operand> operands;
  Path path;
  Element type;
  Semiring semiring = Semiring::Plain;
  std::optional<Scaling> scaling;
  std::optional<Tensor> addend;

  explicit Problem(const Example& example)
      : sizes(example.sizes), type(example.type), semiring(example.semiring) {
    expression.terms.assign(example.terms.begin(), example.terms.end());
    expression.rank = example.rank;
    expression.label_count = sizes.size();
    for (const Labels& term : expression.terms) {
      const Tensor& input = inputs.emplace_back(term, sizes, example.stored, Axes::InOrder);
      operands.push_back({{input.type}, input.sizes, input.strides});
    }
    if (example.is_gram) {
      inputs[1].memory = inputs[0].memory;
      operands[1].twin = 0;
    }
    go_left_to_right();
  }

  Problem() {
    const Element stored = Element(between(0, 11));
    const int kind = between(0, 99);
    const bool is_gram = kind == 0;
    if (is_gram)
      draw_gram(stored);
    else
      draw_expression(kind < 25 ? Kind::Product : kind < 33 ? Kind::Copy : Kind::Any);
    const int count = expression.terms.size();
    const bool rounds_midway = is_half(stored) && (count > 2 || has_lone_sum());
    type = rounds_midway   ? Element::F32
           : between(0, 5) ? stored
           : between(0, 1) ? accumulator_of(stored)
                           : Element::C128;
    draw_operands(stored, is_gram);
    draw_arithmetic(stored);
    if (semiring == Semiring::Plain && type != Element::Bool && !is_gram && expression.rank > 0 &&
        between(0, 2) == 0)
      draw_addend();
    go_left_to_right();
  }

  void go_left_to_right() {
    for (int i = 1, count = inputs.size(); i < count; ++i) path.push_back({i == 1 ? 0 : count + i - 2, i});
  }

  Tensor blank_result(Axes axes) const {
    Labels output(expression.rank);
    std::iota(output.begin(), output.end(), 0);
    return Tensor(output, sizes, type, axes);
  }

  enum class Kind { Any, Product, Copy };

  void draw_gram(Element stored) {
    const int side = between(48, 52);
    expression = {{{0, 2}, {1, 2}}, 2, 3};
    sizes = {side, side, 512 / bytes_of(accumulator_of(stored))};
  }

  // A product has two labels of rows, two of columns, and one or two that are summed.
  void draw_expression(Kind kind) {
    const int count = kind == Kind::Product ? 2
                      : kind == Kind::Copy  ? 1
                                            : std::array{1, 2, 2, 2, 2, 3}[between(0, 5)];
    expression.label_count = kind == Kind::Product ? between(5, 6) : between(kind == Kind::Copy ? 2 : 1, 5);
    expression.rank = kind == Kind::Product ? 4
                      : kind == Kind::Copy  ? expression.label_count
                                            : between(0, expression.label_count);
    draw_sizes();
    expression.terms.resize(count);
    for (int label = 0; label < expression.label_count; ++label) {
      const int holders = kind == Kind::Product ? (label < expression.rank ? 1 + label % 2 : 3)
                          : label >= expression.rank && between(0, 3) ? (1 << count) - 1
                                                                      : between(1, (1 << count) - 1);
      for (int i = 0; i < count; ++i) {
        if (holders >> i & 1) expression.terms[i].push_back(label);
      }
    }
  }

  void draw_sizes() {
    for (int label = 0; label < expression.label_count; ++label)
      sizes.push_back(between(1, std::array{4, 20, 70, 1200}[between(0, 3)]));
    while (std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies{}) > 60000) {
      int64_t& size = sizes[between(0, sizes.size() - 1)];
      size = (size + 1) / 2;
    }
    for (int64_t& size : sizes) {
      if (size > 16 && between(0, 2) == 0) size -= size % 16;  // whole vectors take paths of their own
    }
  }

  void draw_operands(Element stored, bool are_twins) {
    for (const Labels& term : expression.terms) {
      const bool is_real = is_complex(stored) && !are_twins && !inputs.empty() && between(0, 3) == 0;
      inputs.emplace_back(term, sizes, is_real ? real_of(stored) : stored,
                          is_half(type) ? Axes::Random : Axes::RandomOrExpanded);
    }
    if (are_twins) {
      inputs[1] = inputs[0];
      inputs[1].labels = expression.terms[1];
    }
    for (const Tensor& input : inputs) {
      const Properties properties = {input.type, is_complex(input.type) && between(0, 1),
                                     stored >= Element::F16 && !between(0, 9)};
      operands.push_back({properties, input.sizes, input.strides});
    }
    if (are_twins) operands[1].twin = 0;
  }

  void draw_arithmetic(Element stored) {
    const Semiring drawn = Semiring(between(1, 3));
    if (has_semiring(type, drawn) && !is_half(type) && type == stored &&
        between(0, is_integer(type) ? 4 : 1) == 0) {
      semiring = drawn;
      for (Operand& operand : operands) operand.negated = false;
    } else if (type != Element::Bool && between(0, 2) == 0) {
      const int alpha = between(-2, 2), beta = between(-2, 2), turn = is_complex(type);
      scaling = {Number(alpha, turn * between(0, 1)), Number(beta, turn * between(0, 1)), alpha, beta};
    }
  }

  // It often lacks all rows, or all columns.
  void draw_addend() {
    addend = blank_result(Axes::RandomOrExpanded);
    const size_t lacking = between(0, expression.terms.size());
    for (int label : lacking < expression.terms.size() ? expression.terms[lacking] : Labels()) {
      if (label < expression.rank) addend->strides[label] = 0;
    }
  }

  Number add(Number sum, Number term) const {
    switch (semiring) {
      case Semiring::Plain: return sum + term;
      case Semiring::MaxPlus: return std::max(sum.real(), term.real());
      case Semiring::MinPlus: return std::min(sum.real(), term.real());
      default: return std::log(std::exp(sum.real()) + std::exp(term.real()));
    }
  }

  bool has_lone_sum() const {
    for (int label = expression.rank; expression.terms.size() > 1 && label < expression.label_count;
         ++label) {
      if (ranges::count(expression.terms[0], label) != ranges::count(expression.terms[1], label)) return true;
    }
    return false;
  }

  // By offset in the result; NaN where nothing belongs.
  std::vector<Number> expected(const Tensor& result) const {
    std::vector<Number> sums(result.memory.size() / bytes_of(type), NAN);
    std::vector<Number> added(sums.size());
    Sizes index(sizes.size());
    for (size_t carry = 0; carry < sizes.size();) {
      Number product = semiring == Semiring::Plain;
      for (size_t i = 0; i < inputs.size(); ++i) {
        const Number value = inputs[i].at(inputs[i].offset(index));
        if (semiring != Semiring::Plain)
          product += value;
        else
          product *= (operands[i].conjugated ? std::conj(value) : value) * (operands[i].negated ? -1.0 : 1.0);
      }
      Number& sum = sums[result.offset(index)];
      sum = std::isnan(sum.real()) ? product : add(sum, product);
      added[result.offset(index)] =
          addend ? addend->at(addend->offset(index)) : result.at(result.offset(index));
      for (carry = 0; carry < sizes.size() && ++index[carry] == sizes[carry]; ++carry) index[carry] = 0;
    }
    for (size_t i = 0; (scaling || addend) && i < sums.size(); ++i)
      sums[i] = scaling ? scaling->alpha * sums[i] + scaling->beta * added[i] : sums[i] + added[i];
    return sums;
  }
};

std::set<std::string> kernels_seen;

bool check(const Problem& problem, const Tensor& blank, const std::vector<Number>& want,
           const cpu::Machine& machine, const cpu::KernelRow* forced) {
  TreeOptions options = {problem.type, problem.type, problem.semiring};
  if (problem.addend) options.addend_strides = problem.addend->strides;
  Tree tree =
      grow_tree(problem.expression, problem.operands, problem.sizes, problem.path, options, blank.strides);
  tree.nodes[tree.root].scaled = problem.scaling.has_value();

  const cpu::Processor processor(machine, forced);
  processor.arrange(tree);
  std::vector<PlanRow> rows;
  Program program;
  try {
    program = Program(tree, processor, &rows);
  } catch (const std::invalid_argument&) {
    return forced != nullptr;
  }
  for (const PlanRow& row : rows) kernels_seen.insert(row.slices > 1 ? "sliced" : row.kernel);
  if (forced) kernels_seen.insert(std::string("forced ") + forced->name);

  Tensor result = blank;
  std::vector<Buffer> inputs;
  for (const Tensor& input : problem.inputs) inputs.push_back(input.buffer());
  if (problem.operands.back().twin == 0) inputs.back() = inputs[0];
  if (problem.addend) inputs.push_back(problem.addend->buffer());
  const cpu::Scratch arena(cpu::Scratch::Intermediates, program.arena_bytes());
  ArenaWorkspace workspace(arena.data());
  program.run(inputs.data(), result.buffer(), workspace,
              {.scaling = problem.scaling ? &*problem.scaling : nullptr});
  for (size_t i = 0; i < want.size(); ++i) {
    if (std::isnan(want[i].real()) ? result.at(i) != blank.at(i)
                                   : !agrees(problem.type, problem.semiring, result.at(i), want[i]))
      return false;
  }
  return true;
}

// The wide set emulates what the processor may lack.
cpu::Machine machine_with(cpu::Isa isa, const cpu::Caches& caches) {
  cpu::Machine machine = {isa, caches, std::array{1, 2, 3, 64}[between(0, 3)], run_workers};
  if (isa == cpu::Isa::Wide) {
    machine.pairs_bfloat16 = true;
    machine.has_vnni = between(0, 1);
    machine.has_matrix_unit = [] { return true; };
  }
#ifdef __x86_64__
  if (isa == cpu::Isa::Avx512) {
    machine.pairs_bfloat16 = __builtin_cpu_supports("avx512bf16");
    machine.has_vnni = __builtin_cpu_supports("avx512vnni") && between(0, 1);
    machine.has_matrix_unit = cpu::has_working_matrix_unit;
  }
#endif
  return machine;
}

// Tiny caches make small problems cross every block boundary.
constexpr cpu::Caches kCaches[] = {{32 << 10, 512 << 10, 8 << 20}, {1 << 10, 4 << 10, 16 << 10}};

// With the kernel that the planner chooses, and then with each of the table's.
bool check_all_kernels(const Problem& problem, const Tensor& blank, const std::vector<Number>& want,
                       const cpu::Machine& machine, const std::string& name) {
  std::vector<const cpu::KernelRow*> choices = {nullptr};
  for (const cpu::KernelRow& row : cpu::kKernels) choices.push_back(&row);
  bool is_right = true;
  for (const cpu::KernelRow* forced : choices) {
    if (check(problem, blank, want, machine, forced)) continue;
    std::printf("wrong: %s, %s, kernel %s, type %d\n", name.c_str(),
                cpu::kInstructionSets[int(machine.isa)].name, forced ? forced->name : "chosen",
                int(problem.type));
    is_right = false;
  }
  return is_right;
}

// Returns the count of failures, of which a kernel that they miss is one.
int check_examples(const std::vector<cpu::Isa>& sets) {
  int failed = 0;
  for (const Example& example : kExamples) {
    const Problem problem(example);
    const Tensor blank = problem.blank_result(Axes::InOrder);
    const std::vector<Number> want = problem.expected(blank);
    for (cpu::Isa isa : sets) {
      for (const cpu::Caches& caches : kCaches) {
        cpu::Machine machine = machine_with(isa, caches);
        machine.threads = 3;
        failed += !check_all_kernels(problem, blank, want, machine,
                                     "example " + std::to_string(&example - kExamples));
      }
    }
  }
  std::vector<std::string> expected = {"gemm, grouped", "scalar, split sum", "gemm, split sum",
                                       "gemm, symmetric", "sliced"};
  for (const cpu::KernelRow& row : cpu::kKernels) {
    if (!row.variant.on_matrix_unit || cpu::is_built(cpu::Isa::Wide))
      expected.push_back(std::string("forced ") + row.name);
  }
  for (const std::string& kernel : expected) {
    if (kernels_seen.contains(kernel)) continue;
    std::printf("never reached: %s\n", kernel.c_str());
    ++failed;
  }
  return failed;
}

// A team that keeps its caller waiting is soon left alone, and the work is still done, once.
bool leaves_a_stalled_team() {
  static int calls = 0;
  constexpr cpu::Pool stalled = [](int workers, void (*work)(int64_t, int64_t, void*), void* context) {
    ++calls;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    work(0, workers, context);
  };
  std::atomic<int64_t> done = 0;
  const auto count = [](int64_t begin, int64_t end, void* total) {
    *static_cast<std::atomic<int64_t>*>(total) += end - begin;
  };
  for (int call = 0; call < 20; ++call) platform::run_unless_stalled(stalled, 3, count, &done);
  return (platform::is_throttled() ? calls == 0 : calls >= 2 && calls < 20) && done == 60;
}

// Each share waits for all the others, so none can be left to the caller, and every thread has to be woken.
bool threads_keep_their_shares() {
  constexpr int kWorkers = 11;
  struct Call {
    std::atomic<int> arrived = 0;
    std::array<std::thread::id, kWorkers> by;
  } first, second;
  for (Call* call : {&first, &second}) {
    platform::run_on_own_threads(
        kWorkers,
        [](int64_t worker, int64_t, void* context) {
          Call& own = *static_cast<Call*>(context);
          own.by[worker] = std::this_thread::get_id();
          for (++own.arrived; own.arrived < kWorkers;) std::this_thread::yield();
        },
        call);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));  // until they all sleep
  }
  return first.by == second.by;
}

bool reads_quotas() {
  namespace fs = std::filesystem;
  const fs::path root = fs::temp_directory_path() / ("cgroups" + std::to_string(std::random_device()()));
  const auto write = [&](const char* name, const char* text) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  const auto cores = [&](const char* membership) {
    write("membership", membership);
    return platform::read_cores_of_quota(root.string(), (root / "membership").string());
  };
  write("pod/cpu.max", "250000 100000\n");
  write("pod/app/cpu.max", "max 100000\n");
  write("cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  write("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  const bool is_right = cores("0::/pod/app\n") == 3 && cores("0::/other\n") == INT32_MAX &&
                        cores("5:cpuset:/pod\n4:cpu,cpuacct:/docker/1\n") == 1;
  fs::remove_all(root);
  return is_right;
}

}  // namespace

int main(int count, char** words) {
  std::vector<cpu::Isa> sets = {cpu::Isa::Portable, cpu::Isa::Wide};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) sets.push_back(cpu::Isa::Avx2);
  if (__builtin_cpu_supports("avx512vl")) sets.push_back(cpu::Isa::Avx512);
#endif
  std::erase_if(sets, std::not_fn(cpu::is_built));
  int passed = 0, failed = check_examples(sets);
  for (int seed = 0, seeds = count > 1 ? std::atoi(words[1]) : 1200; seed < seeds; ++seed) {
    generator.seed(seed);
    const Problem problem;
    const Tensor blank = problem.blank_result(Axes::Random);
    const std::vector<Number> want = problem.expected(blank);
    for (cpu::Isa isa : sets) {
      const cpu::Machine machine = machine_with(isa, kCaches[seed % 2]);
      bool right = check_indexed(seed, machine) && check_direct(seed, machine) &&
                   (seed % 100 > 3 || check_zeros(seed, machine)) &&
                   (seed % 20 > 0 || check_one_hot(seed, machine)) &&
                   (seed % 5 > 0 || check_gradients(seed, machine));
      if (!right) std::printf("wrong: seed %d, %s, indexed\n", seed, cpu::kInstructionSets[int(isa)].name);
      right &= check_all_kernels(problem, blank, want, machine, "seed " + std::to_string(seed));
      ++(right ? passed : failed);
    }
  }
  for (const auto& [check, fault] : {std::pair(&leaves_a_stalled_team, "kept waiting for a stalled team"),
                                     std::pair(&threads_keep_their_shares, "a share moved to another thread"),
                                     std::pair(&reads_quotas, "misread a CPU quota")}) {
    if (check()) continue;
    std::printf("%s\n", fault);
    ++failed;
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0;
}
