#include "cpu/refinements/zeros.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/program_builder.h"
#include "core/slices.h"
#include "cpu/costs.h"
#include "cpu/processor.h"
#include "cpu/scratch.h"
#include "cpu/task.h"

namespace fasteinsum::cpu {
namespace {

// Measured on Zen 5.
constexpr double kLeastCycles = 4e5;  // of the dense product, beside which a glance costs under 1%
constexpr double kScannedByte = 0.1, kListedEntry = 60, kNonzeroVector = 2, kTransposedByte = 0.15;
constexpr double kListedRow = 20;
constexpr double kMostOfDense = 0.6, kMostScanning = 0.25;  // shares of its cycles
constexpr int64_t kBlockVectors = 4;                        // of the columns that are copied at once
constexpr int64_t kMostEntries = 1 << 18, kMostBlockBytes = 8 << 20;

// One step with the table, the operand that may be mostly zeros, on the left.
struct TableRoles {
  TableRoles(Step step, bool table_is_right) : swapped(table_is_right) {
    if (swapped) step.swap_operands();
    sort_by(step.dims, kLeft);
    for (const Dim& dim : step.dims)
      (dim.is_batch() ? batch : dim.is_row() ? rows : dim.is_column() ? columns : sums).push_back(dim);
    ranges::stable_sort(columns, std::greater(), &Dim::size);
    // The table's dimensions, with its stride, and those of the flat numbers of its rows and terms.
    for (int64_t row = 1, term = 1; const Dim& dim : step.dims) {
      if (dim.is_row())
        table.push_back({dim.size, {dim.stride[kLeft], 0, std::exchange(row, row * dim.size)}});
      if (dim.is_summed())
        table.push_back({dim.size, {dim.stride[kLeft], std::exchange(term, term * dim.size), 0}});
    }
  }

  bool reads_in_place() const { return sums.size() == 1 && columns[0].stride[kRight] == 1; }
  bool writes_in_place() const { return rows.size() == 1 && columns[0].stride[kResult] == 1; }

  bool swapped;
  std::vector<Dim> batch, rows, sums, columns, table;  // the longest of the columns comes first
  int64_t most_entries = 0;                            // in one matrix of the batch
};

// The bits of an element that are 0 in a zero of either sign, repeated to fill a word.
uint64_t magnitude_bits(Element type) {
  if (is_integer(type)) return UINT64_MAX;
  if (is_half(type)) return 0x7fff7fff7fff7fff;
  return type == Element::F32 || type == Element::C64 ? 0x7fffffff7fffffff : INT64_MAX;
}

template <int64_t Bytes>
bool has_nonzero(const char* from, uint64_t bits) {
  uint64_t words[ceil_div(Bytes, 8)] = {}, any = 0;
  std::memcpy(words, from, Bytes);
  for (uint64_t word : words) any |= word;
  return any & bits;
}

// The nonzeros of one matrix, by rows.
struct Nonzeros {
  std::vector<int32_t> pointers, terms;
  std::vector<char> values;
};

class SkippingTask final : public Task {
 public:
  SkippingTask(std::unique_ptr<const Task> dense, const Step& step, const Machine& machine,
               std::vector<TableRoles> candidates)
      : dense_(std::move(dense)),
        machine_(machine),
        type_(step.element[kLeft]),
        wide_(accumulator_of(type_)),
        result_type_(step.element[kResult]),
        candidates_(std::move(candidates)) {
    cycles = dense_->cycles;
    memory = dense_->memory;
  }

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override {
    for (const TableRoles& roles : candidates_) {
      const char *const table = operands[roles.swapped].data, *const other = operands[!roles.swapped].data;
      if (!looks_sparse(roles, table) || !is_finite(roles, other) ||
          !try_skipping(roles, table, other, result.data, context))
        continue;
      if (context.findings) context.findings->skipped_zeros = true;
      if (context.watch) context.watch->advance(cycles);
      return;
    }
    dense_->run(operands, result, context);
  }
  StepReport report() const override { return dense_->report(); }

 private:
  // By a sample, which ends at the first few entries of an operand without zeros.
  bool looks_sparse(const TableRoles& roles, const char* table) const {
    constexpr int64_t kSampled = 512, kExcused = 3;
    const int64_t item = bytes_of(type_), elements = volume(roles.table), matrices = volume(roles.batch);
    const double most_share = 0.8 * roles.most_entries / elements;
    uint64_t random = 0;
    for (int64_t sampled = 1, found = 0; sampled <= kSampled; ++sampled) {
      random = random * 6364136223846793005 + 1442695040888963407;
      const int64_t place = Odometer(roles.table, (random >> 16) % elements).offset[kLeft] +
                            Odometer(roles.batch, sampled % matrices).offset[kLeft];
      uint64_t words[2] = {};
      std::memcpy(words, table + place * item, item);
      found += ((words[0] | words[1]) & magnitude_bits(type_)) != 0;
      if (found > kExcused + most_share * sampled) return false;
    }
    return true;
  }

  // Zero times an infinity or a NaN is NaN. Either would show in the sum of all the elements.
  bool is_finite(const TableRoles& roles, const char* other) const {
    if (is_integer(type_)) return true;
    Dims dims;
    for (const auto* group : {&roles.batch, &roles.sums, &roles.columns}) {
      for (const Dim& dim : *group) dims.push_back({dim.size, {dim.stride[kRight], 0, 0}});
    }
    const platform::FloatState before = platform::float_state();
    union {
      float narrow[4];
      double wide[2];
    } total = {};
    run_unary(dims, type_, wide_, other, &total, machine_);
    platform::set_float_state(before);
    return wide_ == Element::F32 || wide_ == Element::C64
               ? std::isfinite(total.narrow[0]) && std::isfinite(total.narrow[1])
               : std::isfinite(total.wide[0]) && std::isfinite(total.wide[1]);
  }

  struct Found {
    int32_t row, term;
    const char* value;
  };

  // Stops early once there are too many. The threads share `room`, so each takes from it only now and then.
  template <int64_t Item>
  std::vector<Found> scan(const TableRoles& roles, const char* table, Range lines,
                          std::atomic<int64_t>& room) const {
    constexpr int64_t kAtOnce = kLineBytes / Item;
    constexpr size_t kTakenAtOnce = 256;
    std::vector<Found> found;
    size_t taken = 0;
    constexpr int64_t kLinesPerFirstLine = 8, kChanceEntries = 32;
    const int64_t first_lines = (lines.end - lines.begin) / kLinesPerFirstLine;
    const double most_in_first_lines =
        kChanceEntries + double(roles.most_entries) * first_lines * roles.table[0].size / volume(roles.table);
    const Dim along = roles.table[0];
    const uint64_t bits = magnitude_bits(type_);
    Odometer line(DimSpan(roles.table).subspan(1), lines.begin);
    for (int64_t done = lines.begin; done < lines.end && room >= 0; ++done, line.advance()) {
      const char* const start = table + line.offset[kLeft] * Item;
      for (int64_t first = 0; first < along.size; first += kAtOnce) {
        if (first + kAtOnce <= along.size && !has_nonzero<kLineBytes>(start + first * Item, bits)) continue;
        for (int64_t i = first; i < std::min(first + kAtOnce, along.size); ++i) {
          if (has_nonzero<Item>(start + i * Item, bits))
            found.push_back({int32_t(line.offset[kResult] + i * along.stride[kResult]),
                             int32_t(line.offset[kRight] + i * along.stride[kRight]), start + i * Item});
        }
        if (std::ssize(found) > roles.most_entries) break;
      }
      if (found.size() >= taken + kTakenAtOnce) room -= found.size() - std::exchange(taken, found.size());
      // A sample cannot tell one entry in 100 from one in 300, but the first lines can.
      if (done + 1 == lines.begin + first_lines && std::ssize(found) > most_in_first_lines) room = -1;
    }
    room -= found.size() - taken;
    return found;
  }

  std::optional<Nonzeros> find_nonzeros(const TableRoles& roles, const char* table) const {
    const int64_t item = bytes_of(type_), lines = volume(roles.table) / roles.table[0].size;
    const int workers =
        std::min<int64_t>(machine_.workers_for(volume(roles.table) * item * kScannedByte), lines);
    const auto scan_lines = item == 2   ? &SkippingTask::scan<2>
                            : item == 4 ? &SkippingTask::scan<4>
                            : item == 8 ? &SkippingTask::scan<8>
                                        : &SkippingTask::scan<16>;
    std::vector<std::vector<Found>> parts(workers);
    std::atomic<int64_t> room = roles.most_entries;
    share(machine_.pool, workers, workers, workers, [&](int64_t, int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part)
        parts[part] = (this->*scan_lines)(
            roles, table, {start_of(part, lines, workers), start_of(part + 1, lines, workers)}, room);
    });
    if (room < 0) return std::nullopt;
    // A pass without any entry clears its result as one block, and a slice of ours has gaps.
    static constexpr char kZero[16] = {};
    if (room == roles.most_entries) {
      parts[0].push_back({0, 0, kZero});
      --room;
    }

    const int64_t entries = roles.most_entries - room;
    Nonzeros sorted = {std::vector<int32_t>(volume(roles.rows) + 2), std::vector<int32_t>(entries),
                       std::vector<char>(entries * item)};
    for (const auto& part : parts) {
      for (const Found& entry : part) ++sorted.pointers[entry.row + 2];
    }
    std::partial_sum(sorted.pointers.begin(), sorted.pointers.end(), sorted.pointers.begin());
    for (const auto& part : parts) {
      for (const Found& entry : part) {
        const int64_t place = sorted.pointers[entry.row + 1]++;  // which ends up at the row's end
        sorted.terms[place] = entry.term;
        std::memcpy(&sorted.values[place * item], entry.value, item);
      }
    }
    if (wide_ != type_) {
      std::vector<char> widened(entries * bytes_of(wide_));
      Dims dims;
      if (entries > 1) dims.push_back({entries, {1, 0, 1}});
      run_unary(dims, type_, wide_, sorted.values.data(), widened.data(), machine_);
      sorted.values = std::move(widened);
    }
    return sorted;
  }

  bool try_skipping(const TableRoles& roles, const char* table, const char* other, char* result,
                    const Context& context) const {
    Odometer matrix(roles.batch, 0);
    for (int64_t rest = volume(roles.batch); rest > 0 && !context.should_stop(); --rest, matrix.advance()) {
      std::optional<Nonzeros> nonzeros = find_nonzeros(roles, table + matrix.offset[kLeft] * bytes_of(type_));
      if (!nonzeros) return false;
      multiply(roles, *nonzeros, other + matrix.offset[kRight] * bytes_of(type_),
               result + matrix.offset[kResult] * bytes_of(result_type_), context);
    }
    return true;
  }

  // The indexed kernel wants contiguous columns of one type. So it takes them in slices, which are copied if
  // they are not so.
  void multiply(const TableRoles& roles, Nonzeros& nonzeros, const char* other, char* result,
                const Context& context) const {
    const Copies copies = {!roles.reads_in_place() || type_ != wide_,
                           !roles.writes_in_place() || result_type_ != wide_};
    const int64_t widest = std::min(roles.columns[0].size, kBlockVectors * machine_.geometry().lanes(wide_) *
                                                               (copies.in || copies.out ? 1 : 4));
    std::vector<Cut> cuts;
    Sizes sizes;
    std::vector<Slices::Tensor> tensors = {
        {wide_, {}}, {type_, {}}, {Element::I32, {}}, {Element::I32, {}}, {result_type_, {}}};
    for (const Dim& column : roles.columns) {
      cuts.push_back({int(sizes.size()), sizes.empty() ? widest : 1});
      sizes.push_back(column.size);
      for (Slices::Tensor& tensor : tensors) tensor.strides.push_back(0);
      tensors[kOther].strides.back() = column.stride[kRight];
      tensors.back().strides.back() = column.stride[kResult];
    }
    const SliceGrid grid(cuts, sizes);
    const int64_t slice_bytes =
        (copies.in * volume(roles.sums) + copies.out * volume(roles.rows)) * widest * bytes_of(wide_);
    const int workers = std::min<int64_t>(
        {machine_.threads, grid.count(), kMostBlockBytes / std::max<int64_t>(slice_bytes, 1)});
    const Processor processor(machine_.with_threads(workers > 1 ? 1 : machine_.threads));
    Sizes label_sizes = {volume(roles.rows), volume(roles.sums), 0, std::ssize(nonzeros.terms)};
    std::vector<Slices::Programs> by_shape;
    for (int shape = 0; shape < grid.shapes(); ++shape) {
      label_sizes[kColumn] = grid.sizes_in(shape)[0];
      by_shape.push_back({program_of_slice(roles, copies, label_sizes, processor)});
    }
    const Slices slices(grid, std::move(tensors), std::move(by_shape), Combining::SideBySide);

    const auto buffer = [](const void* data) { return Buffer{static_cast<char*>(const_cast<void*>(data))}; };
    const Buffer inputs[] = {buffer(nonzeros.values.data()), buffer(other), buffer(nonzeros.pointers.data()),
                             buffer(nonzeros.terms.data())};
    share(machine_.pool, grid.count(), workers, 4 * workers, [&](int64_t, int64_t begin, int64_t end) {
      const Scratch arena(Scratch::Blocks, slices.needs().arena_bytes);
      ArenaWorkspace workspace(arena.data());
      for (int64_t slice = begin; slice < end && !context.should_stop(); ++slice)
        slices.run(inputs, {result}, workspace, {.sizes = label_sizes.data()}, slice, slice + 1);
    });
  }

  // Of a slice's program.
  enum Input { kValues, kOther, kPointers, kTerms, kInputs };
  enum Label { kRow, kTerm, kColumn, kEntry };
  struct Copies {
    bool in, out;
  };

  Program program_of_slice(const TableRoles& roles, Copies copies, const Sizes& sizes,
                           const Processor& processor) const {
    const int64_t width = sizes[kColumn];
    ProgramBuilder builder(kInputs, processor);
    const auto add_copy = [&](int value, const std::vector<Dim>& lines, Side side, Element from, Element to) {
      return builder.add(processor.compile(copy_of_block(lines, roles.columns[0], width, side, from, to)),
                         {value}, to, volume(lines) * width);
    };
    const int other = copies.in ? add_copy(kOther, roles.sums, kRight, type_, wide_) : kOther;
    const Layout indices = {{}, {1}, Element::I32};
    Pass pass = {
        .pattern = {kEntry, {kRow, kTerm}, {sizes[kRow], sizes[kTerm]}, true},
        .factors = {{{kEntry}, {1}, wide_},
                    {{kTerm, kColumn}, {copies.in ? width : roles.sums[0].stride[kRight], 1}, wide_}},
        .indices = {indices, indices},
        .result = {{kRow, kColumn}, {copies.out ? width : roles.rows[0].stride[kResult], 1}, wide_},
        .sizes = sizes};
    const int sums = builder.add(processor.compile_pass(pass), {kValues, other, kPointers, kTerms}, wide_,
                                 sizes[kRow] * width);
    if (copies.out) add_copy(sums, roles.rows, kResult, wide_, result_type_);
    return builder.finish();
  }

  // Between a tensor and a block of its columns, which has a contiguous row for each of the `lines`.
  static Step copy_of_block(const std::vector<Dim>& lines, const Dim& column, int64_t width, Side side,
                            Element from, Element to) {
    Step step = {{{from, from, to}, {}, true}, {}};
    const auto add = [&](int64_t size, int64_t in_tensor, int64_t in_block) {
      if (size > 1)
        step.dims.push_back(
            {size, {side == kResult ? in_block : in_tensor, 0, side == kResult ? in_tensor : in_block}});
    };
    add(width, column.stride[side], 1);
    for (int64_t stride = width; const Dim& dim : lines)
      add(dim.size, dim.stride[side], std::exchange(stride, stride * dim.size));
    fuse(step.dims);
    return step;
  }

  const std::unique_ptr<const Task> dense_;
  const Machine machine_;
  const Element type_, wide_, result_type_;
  const std::vector<TableRoles> candidates_;
};

// How many nonzeros each matrix of the table may have for skipping to gain clearly. 0 if it never would.
int64_t most_entries(const TableRoles& roles, const Step& step, double dense_cycles, const Machine& machine) {
  if (roles.rows.empty() || roles.sums.empty() || roles.columns.empty() || roles.table[0].stride[kLeft] != 1)
    return 0;
  const Element type = step.element[kLeft];
  const double item = bytes_of(accumulator_of(type)), lanes = machine.geometry().lanes(type);
  const double rows = volume(roles.rows), terms = volume(roles.sums), columns = volume(roles.columns);
  const double dense = dense_cycles / volume(roles.batch),
               scanning = rows * terms * bytes_of(type) * kScannedByte;
  const double block = (rows + terms) * kBlockVectors * lanes * item;
  if (dense < kLeastCycles || scanning > kMostScanning * dense || roles.columns[0].size < lanes ||
      block > kMostBlockBytes)
    return 0;
  const auto moving = [&](bool is_in_place) {
    return columns * item * (cost::kCachedByte + (is_in_place ? 0 : kTransposedByte));
  };
  const double fixed =
      scanning + terms * (moving(roles.reads_in_place()) + columns * item * cost::kCachedByte) +
      rows * (kListedRow + moving(roles.writes_in_place() && !is_half(step.element[kResult])));
  const double entry = kListedEntry + columns / lanes * kNonzeroVector * (is_complex(type) ? 2 : 1);
  // Beyond this share, a promise of gain says more about the price of the dense kernel than about zeros.
  constexpr double kMostShare = 0.125;
  return std::clamp<double>((kMostOfDense * dense - fixed) / entry, 0,
                            std::min<double>(kMostEntries, kMostShare * rows * terms));
}

}  // namespace

std::unique_ptr<const Task> skipping_zeros(std::unique_ptr<const Task> dense, const Step& step,
                                           const Machine& machine) {
  const Element type = step.element[kLeft];
  if (dense->cycles < kLeastCycles || step.unary || step.semiring != Semiring::Plain || step.scaled ||
      step.has_addend || !step.repeats.once() || step.conjugated[kLeft] || step.conjugated[kRight] ||
      type < Element::I32 || accumulator_of(step.element[kResult]) != accumulator_of(type))
    return dense;
  std::vector<TableRoles> candidates;
  for (bool swapped : {false, true}) {
    TableRoles roles(step, swapped);
    if ((roles.most_entries = most_entries(roles, step, dense->cycles, machine)) > 0)
      candidates.push_back(std::move(roles));
  }
  if (candidates.empty()) return dense;
  return std::make_unique<SkippingTask>(std::move(dense), step, machine, std::move(candidates));
}

}  // namespace fasteinsum::cpu
