#include "torch/sparse/matrix_product.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <atomic>
#include <bit>
#include <numeric>

#include "engine/host.h"
#include "torch/binding.h"

namespace fasteinsum {
namespace {

constexpr int kProduct = 2;  // after kLeft and kRight
constexpr double kCyclesOfEntry = 50;
constexpr int64_t kGrainsOfWorker = 8;

struct Rows {
  explicit Rows(const CompressedRows& given)
      : count(given.first.numel() - 1),
        starts(given.first.const_data_ptr<int64_t>()),
        columns(given.second.const_data_ptr<int64_t>()) {}

  int64_t count;
  const int64_t *starts, *columns;
};

// Gives distinct columns back in order. It has a bit for each, so it sorts only the blocks of 4,096 in use.
class ColumnSet {
 public:
  explicit ColumnSet(int64_t columns) : bits_(columns / 64 + 1), words_in_use_(columns / 4096 + 1) {}

  void add(uint64_t column) {
    uint64_t& words = words_in_use_[column / 4096];
    if (!words) blocks_.push_back(column / 4096);
    words |= uint64_t(1) << column / 64 % 64;
    bits_[column / 64] |= uint64_t(1) << column % 64;
  }

  void move_to(std::vector<int64_t>& columns) {
    ranges::sort(blocks_);
    for (const int64_t block : blocks_) {
      for (uint64_t words = std::exchange(words_in_use_[block], 0); words; words &= words - 1) {
        const int64_t word = block * 64 + std::countr_zero(words);
        for (uint64_t bits = std::exchange(bits_[word], 0); bits; bits &= bits - 1)
          columns.push_back(word * 64 + std::countr_zero(bits));
      }
    }
    blocks_.clear();
  }

 private:
  std::vector<uint64_t> bits_, words_in_use_;
  std::vector<int64_t> blocks_;
};

// Calls visit(left's entry, right's entry) for each product in a row.
template <class Visit>
void for_each_pair(const Rows& left, const Rows& right, int64_t row, const Visit& visit) {
  for (int64_t a = left.starts[row], last = left.starts[row + 1]; a < last; ++a) {
    const int64_t summed = left.columns[a];
    for (int64_t b = right.starts[summed], end = right.starts[summed + 1]; b < end; ++b) visit(a, b);
  }
}

template <class Number>
void fill(int missing, const std::array<Rows, 3>& patterns, const std::array<at::Tensor, 3>& values,
          int64_t columns) {
  const Rows &left = patterns[kLeft], &right = patterns[kRight], &product = patterns[kProduct];
  Number* const written = values[missing].data_ptr<Number>();
  const Number *const of_left = values[kLeft].const_data_ptr<Number>(),
                      *const of_right = values[kRight].const_data_ptr<Number>(),
                      *const of_product = values[kProduct].const_data_ptr<Number>();
  const cpu::Machine machine = on_torchs_threads(host_machine());
  // Any row may add to an entry on the right.
  const int workers = missing == kRight ? 1 : machine.workers_for(values[kLeft].numel() * kCyclesOfEntry);
  const at::Tensor entries_by_column = at::empty({workers, columns}, at::kLong);
  int64_t* const tables = entries_by_column.data_ptr<int64_t>();
  const auto fill_rows = [&](int worker, int64_t first, int64_t end) {
    int64_t* const entry_at = tables + worker * columns;
    for (int64_t row = first; row < end; ++row) {
      for (int64_t c = product.starts[row]; c < product.starts[row + 1]; ++c)
        entry_at[product.columns[c]] = c;
      for_each_pair(left, right, row, [&](int64_t a, int64_t b) {
        const int64_t c = entry_at[right.columns[b]];
        if (missing == kProduct) written[c] += of_left[a] * of_right[b];
        if (missing == kLeft) written[a] += of_product[c] * of_right[b];
        if (missing == kRight) written[b] += of_product[c] * of_left[a];
      });
    }
  };
  cpu::share(machine.pool, left.count, workers, workers * kGrainsOfWorker, fill_rows);
}

}  // namespace

CompressedRows pattern_of_product(const CompressedRows& of_left, const CompressedRows& of_right,
                                  int64_t columns) {
  const Rows left(of_left), right(of_right);
  const cpu::Machine machine = on_torchs_threads(host_machine());
  const int workers = machine.workers_for(of_left.second.numel() * kCyclesOfEntry);
  const at::Tensor all_starts = at::zeros(left.count + 1, at::kLong);
  int64_t* const starts = all_starts.data_ptr<int64_t>();
  std::vector<std::vector<int64_t>> parts(workers == 1 ? 1 : workers * kGrainsOfWorker);
  const int64_t count = parts.size();
  std::atomic<bool> has_memory = true;  // nothing may be thrown from a worker
  cpu::share(machine.pool, count, workers, count, [&](int, int64_t part, int64_t) {
    try {
      ColumnSet set(columns);
      std::vector<int64_t> found;
      const int64_t end = cpu::start_of(part + 1, left.count, count);
      for (int64_t row = cpu::start_of(part, left.count, count); row < end; ++row) {
        for_each_pair(left, right, row, [&](int64_t, int64_t b) { set.add(right.columns[b]); });
        const int64_t before = found.size();
        set.move_to(found);
        starts[row + 1] = found.size() - before;
      }
      parts[part] = std::move(found);
    } catch (const std::bad_alloc&) {
      has_memory = false;
    }
  });
  TORCH_CHECK_WITH(OutOfMemoryError, has_memory, "not enough memory for the product of two sparse matrices");
  std::partial_sum(starts, starts + left.count + 1, starts);
  const at::Tensor all_columns = allocate({starts[left.count]}, {1}, Element::I64, c10::kCPU);
  for (int64_t* next = all_columns.data_ptr<int64_t>(); const std::vector<int64_t>& part : parts)
    next = ranges::copy(part, next).out;
  return {all_starts, all_columns};
}

at::Tensor missing_values(const std::array<CompressedRows, 3>& patterns,
                          const std::array<std::optional<at::Tensor>, 3>& given, int64_t columns) {
  const int missing = ranges::find_if(given, [](const auto& values) { return !values; }) - given.begin();
  const at::ScalarType type = given[missing == kLeft ? kRight : kLeft]->scalar_type();
  std::array<at::Tensor, 3> values;
  for (int i = 0; i < 3; ++i)
    values[i] = i == missing ? allocate(patterns[i].second.sizes(), {1}, *element_of(type), c10::kCPU).zero_()
                             : given[i]->resolve_conj().resolve_neg().contiguous();
  AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES(type, "sparse times sparse", [&] {
    fill<scalar_t>(missing, {Rows(patterns[kLeft]), Rows(patterns[kRight]), Rows(patterns[kProduct])}, values,
                   columns);
  });
  return values[missing];
}

}  // namespace fasteinsum
