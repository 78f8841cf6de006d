// Indexed steps and the skipping of zeros, against naive loops. Each array is a heap block of its exact size.
#include <random>

#include "cpu/indexed.h"
#include "cpu/processor.h"

using namespace fasteinsum;

namespace {

std::vector<float> small_numbers(int64_t count, std::mt19937& generator) {
  std::vector<float> numbers(count);
  for (float& number : numbers) number = int(generator() % 5) - 2;
  return numbers;
}

template <class T>
char* bytes(std::vector<T>& items) {
  return reinterpret_cast<char*>(items.data());
}

}  // namespace

// A matrix times two dense factors, of which the seed says what the result keeps. Some have a bad coordinate.
bool check_indexed(int seed, const cpu::Machine& machine) {
  std::mt19937 generator(seed);
  const int64_t rows = 1 + generator() % 40, columns = 1 + generator() % 40, width = 1 + generator() % 70,
                entries = 1 + generator() % 1200;
  std::vector<int32_t> row_of(entries), pointers(rows + 1);
  std::vector<int64_t> column_of(entries);
  for (int32_t& row : row_of) row = generator() % rows * (generator() % rows) / rows;
  for (int64_t& column : column_of) column = generator() % columns;
  const bool is_compressed = generator() % 2, keeps_width = generator() % 2, is_broken = generator() % 8 == 0;
  if (is_compressed) ranges::sort(row_of);
  for (int64_t row = 0; row <= rows; ++row)
    pointers[row] = ranges::count_if(row_of, [&](int32_t other) { return other < row; });

  enum Kept { kRows, kColumns, kEntries, kNothing };
  const Kept kept = Kept(generator() % 4);
  const int64_t pitch = keeps_width ? width : 1, lines = std::array{rows, columns, entries, int64_t(1)}[kept];
  std::vector<float> values = small_numbers(entries, generator),
                     left = small_numbers(rows * width, generator),
                     right = small_numbers(columns * width, generator), got(lines * pitch, 99),
                     want(got.size());
  for (int64_t entry = 0; entry < entries; ++entry) {
    const int64_t row = row_of[entry], column = column_of[entry],
                  line = std::array{row, column, entry, int64_t(0)}[kept];
    for (int64_t i = 0; i < width; ++i)
      want[line * pitch + i * keeps_width] +=
          values[entry] * left[row * width + i] * right[column * width + i];
  }
  if (is_broken) column_of[generator() % entries] = generator() % 2 ? -1 : columns;

  const cpu::IndexedStep step = {
      Element::F32,
      Semiring::Plain,
      entries,
      {{bytes(is_compressed ? pointers : row_of), 1, false, rows}, {bytes(column_of), 1, true, columns}},
      is_compressed,
      {width},
      {{bytes(values), 1, {0, 0}, {0}},
       {bytes(left), 0, {width, 0}, {1}},
       {bytes(right), 0, {0, width}, {1}}},
      {bytes(got),
       pitch * (kept == kEntries),
       {pitch * (kept == kRows), pitch * (kept == kColumns)},
       {keeps_width}},
      lines * pitch,
      seed % 3 == 0};
  return cpu::run_indexed(step, machine, nullptr) ? !is_broken && got == want : is_broken;
}

// A matrix or its transpose times a vector, a table, or a stack of tables with weights of their own.
template <class Index>
static bool check_direct_with(std::mt19937& generator, const cpu::Machine& machine) {
  const bool is_vector = generator() % 2, is_transposed = generator() % 2, is_broken = generator() % 8 == 0;
  int64_t lines = 1 + generator() % 200, longest = 1 + generator() % (generator() % 4 ? 40 : 1200), width = 1,
          pitch = 1, tables = 1;
  if (!is_vector && generator() % 16 == 0) {  // a table that is packed
    lines = 1 + generator() % 4;
    longest = 400;
    width = 129 + generator() % 32;
    pitch = 256;
  } else if (!is_vector) {
    longest = 1 + generator() % 6;
    width = pitch = 2 + generator() % (generator() % 3 ? 32 : 150);
    tables = generator() % 2 ? 1 : 5;
  }
  const int64_t size = tables * lines * width;
  std::vector<Index> pointers(lines + 1);
  const int64_t one_in = is_vector && generator() % 4 == 0 ? 8 * longest : 1;  // of the rows may have entries
  for (int64_t row = 0; row < lines; ++row)
    pointers[row + 1] = pointers[row] + (generator() % one_in ? 0 : generator() % (longest + 1));
  const int64_t entries = ++pointers.back();
  std::vector<Index> columns(entries);
  for (Index& column : columns) column = generator() % lines;
  std::vector<float> values = small_numbers(tables * entries, generator),
                     dense = small_numbers(tables * lines * pitch, generator), got(size, 99), want(size);
  for (int64_t entry = 0, row = 0; entry < entries; ++entry) {
    while (pointers[row + 1] <= entry) ++row;
    const int64_t to = is_transposed ? columns[entry] : row, from = is_transposed ? row : columns[entry];
    for (int64_t table = 0; table < tables; ++table) {
      for (int64_t i = 0; i < width; ++i)
        want[(table * lines + to) * width + i] +=
            values[table * entries + entry] * dense[(table * lines + from) * pitch + i];
    }
  }
  if (is_broken && generator() % 2) {
    columns[generator() % entries] = generator() % 2 ? -1 : lines;
  } else if (is_broken) {
    pointers[generator() % (lines + 1)] = generator() % 2 ? -1 : entries + 1;
  }
  const int64_t apart = generator() % 4 ? 1 : 2;
  std::vector<Index> spread(lines * apart + 1, -1);
  for (int64_t row = 0; row <= lines; ++row) spread[row * apart] = pointers[row];

  const auto along_dense = [&](int64_t of_width, int64_t of_tables) {
    return is_vector ? Sizes() : tables == 1 ? Sizes{of_width} : Sizes{of_width, of_tables};
  };
  const auto lying = [&](std::vector<float>& numbers, int64_t row, bool is_by_rows) {
    return cpu::IndexedTensor{
        bytes(numbers), 0, {row * is_by_rows, row * !is_by_rows}, along_dense(1, lines * row)};
  };
  const cpu::IndexedStep step = {
      Element::F32,
      Semiring::Plain,
      entries,
      {{bytes(spread), apart, sizeof(Index) == 8, lines}, {bytes(columns), 1, sizeof(Index) == 8, lines}},
      true,
      along_dense(width, tables),
      {{bytes(values), 1, {0, 0}, along_dense(0, entries)}, lying(dense, pitch, is_transposed)},
      lying(got, width, !is_transposed),
      size,
      generator() % 2 == 0};
  return cpu::run_indexed(step, machine, nullptr) ? !is_broken && got == want : is_broken;
}

bool check_direct(int seed, const cpu::Machine& machine) {
  std::mt19937 generator(seed);
  return generator() % 2 ? check_direct_with<int32_t>(generator, machine)
                         : check_direct_with<int64_t>(generator, machine);
}

// Of "e,jhd,jd,ihd" for its first three factors, where the entries lie at (i, j).
bool check_gradients(int seed, const cpu::Machine& machine) {
  std::mt19937 generator(seed);
  const int64_t rows = 1 + generator() % 40, width = 2 + generator() % 70, heads = 1 + generator() % 4,
                entries = 1 + generator() % 1200, row = heads * width;
  std::vector<int32_t> first(entries), second(entries);
  for (int32_t& index : first) index = generator() % rows;
  for (int32_t& index : second) index = generator() % rows;
  std::vector<float> factors[4], got[3], want[3];
  for (int n = 0; int64_t elements : {entries, rows * row, rows * width, rows * row})
    factors[n++] = small_numbers(elements, generator);
  for (int n = 0; n < 3; ++n) {
    got[n].assign(factors[n].size(), 99);
    want[n].resize(factors[n].size());
  }
  for (int64_t entry = 0; entry < entries; ++entry) {
    for (int64_t i = 0; i < row; ++i) {
      const int64_t at[] = {entry, second[entry] * row + i, second[entry] * width + i % width,
                            first[entry] * row + i};
      const auto of = [&](int n) { return factors[n % 3][at[n % 3]]; };
      for (int n = 0; n < 3; ++n) want[n][at[n]] += of(n + 1) * of(n + 2) * factors[3][at[3]];
    }
  }
  const cpu::IndexedStep step = {Element::F32,
                                 Semiring::Plain,
                                 entries,
                                 {{bytes(first), 1, false, rows}, {bytes(second), 1, false, rows}},
                                 false,
                                 {width, heads},
                                 {{bytes(factors[0]), 1, {0, 0}, {0, 0}},
                                  {bytes(factors[1]), 0, {0, row}, {1, width}},
                                  {bytes(factors[2]), 0, {0, width}, {1, 0}},
                                  {bytes(factors[3]), 0, {row, 0}, {1, width}}},
                                 {nullptr, 0, {0, 0}, {0, 0}},
                                 1};
  std::vector<cpu::IndexedGradient> gradients;
  for (int n = 0; n < 3; ++n) {
    gradients.push_back({step.factors[n], std::ssize(got[n])});
    gradients[n].tensor.data = bytes(got[n]);
  }
  return cpu::run_gradients(step, gradients, machine, nullptr) && ranges::equal(got, want);
}

// A table with a few nonzeros, with the other operand and the result in each layout.
bool check_zeros(int seed, cpu::Machine machine) {
  constexpr int64_t kRows = 250, kTerms = 260, kColumns = 421;
  std::mt19937 generator(seed);
  const bool turns_other = seed & 1, turns_result = seed & 2;
  const Dim row = {kRows, {kTerms, 0, turns_result ? 1 : kColumns}},
            term = {kTerms, {1, turns_other ? 1 : kColumns, 0}},
            column = {kColumns, {0, turns_other ? kTerms : 1, turns_result ? kRows : 1}};
  std::vector<float> table(kRows * kTerms), other = small_numbers(kTerms * kColumns, generator),
                                            got(kRows * kColumns, 99), want(got.size());
  for (int entry = 0, entries = seed / 100 % 2 ? 0 : 100; entry < entries; ++entry) {
    const int64_t i = generator() % kRows, j = generator() % kTerms;
    ++table[i * kTerms + j];
    for (int64_t k = 0; k < kColumns; ++k)
      want[i * row.stride[kResult] + k * column.stride[kResult]] +=
          other[j * term.stride[kRight] + k * column.stride[kRight]];
  }
  Step step = {{{Element::F32, Element::F32, Element::F32}}, {}};
  for (const Dim& dim : {column, term, row}) step.dims.push_back(dim);
  machine.skips_zeros = true;
  Findings findings;
  const Buffer operands[] = {{bytes(table)}, {bytes(other)}};
  cpu::Processor(machine).compile(step)->run(operands, {bytes(got)}, {nullptr, nullptr, &findings});
  return findings.skipped_zeros && got == want;
}

// "tke,td,edf->tkf" with a one-hot tke, or the gradient of its matrices.
bool check_one_hot(int seed, const cpu::Machine& machine) {
  enum Label { kToken, kSlot, kExpert, kInner, kOuter, kEntry };
  std::mt19937 generator(seed);
  const auto up_to = [&](int64_t most) { return 1 + int64_t(generator() % most); };
  const int64_t tokens = up_to(300), slots = up_to(3), experts = up_to(5), inner = up_to(30),
                outer = up_to(30);
  const bool is_gradient = generator() % 2;
  std::vector<int32_t> picks(tokens * slots);
  for (int32_t& pick : picks) pick = generator() % experts;
  std::vector<float> rows = small_numbers(tokens * inner, generator),
                     matrices = small_numbers(experts * inner * outer, generator),
                     products = small_numbers(tokens * slots * outer, generator);
  std::vector<float>&got = is_gradient ? matrices : products, want(got.size());
  for (int64_t entry = 0; entry < tokens * slots; ++entry) {
    for (int64_t within = 0; within < inner * outer; ++within) {
      const int64_t in_matrices = picks[entry] * inner * outer + within,
                    in_products = entry * outer + within % outer;
      want[is_gradient ? in_matrices : in_products] +=
          rows[entry / slots * inner + within / outer] *
          (is_gradient ? products[in_products] : matrices[in_matrices]);
    }
  }
  const Layout of_matrices = {{kExpert, kInner, kOuter}, {inner * outer, outer, 1}, Element::F32},
               of_products = {{kToken, kSlot, kOuter}, {slots * outer, outer, 1}, Element::F32};
  Pass pass = {{kEntry, {kToken, kSlot, kExpert}, {0, 0, experts}, false, 2},
               {{{kToken, kInner}, {inner, 1}, Element::F32}, is_gradient ? of_products : of_matrices},
               {{{}, {slots, 1}, Element::I32}},
               is_gradient ? of_matrices : of_products,
               {tokens, slots, experts, inner, outer, 1}};
  const Buffer operands[] = {{bytes(rows)}, {bytes(is_gradient ? products : matrices)}, {bytes(picks)}};
  cpu::Processor(machine).compile_pass(pass)->run(operands, {bytes(got)}, {.sizes = pass.sizes.data()});
  return got == want;
}
