#include "cpu/groups.h"

#include <bit>
#include <cstring>
#include <numeric>

#include "cpu/costs.h"
#include "cpu/kernels/indexed/plan.h"
#include "cpu/scratch.h"
#include "cpu/task.h"

namespace fasteinsum::cpu {
namespace {

// python/fasteinsum/_order/sparse.py expects groups by these same bounds.
constexpr double kLeastMatrix = 128, kLeastSide = 4;
constexpr double kLeastGroup = 4, kLeastMatrixForOneRow = 4096;
constexpr double kGroupedEntry = 40;  // cycles to sort it, and to copy its two rows

// One of the two tensors that have a row for each entry, and its copy in a block.
class GroupedRows {
 public:
  GroupedRows(const IndexedStep& step, const IndexedTensor& tensor, Element type)
      : step_(step), tensor_(tensor), item_(bytes_of(type)), in_block(step.dense_sizes.size()) {
    std::vector<int> dims(step.dense_sizes.size());
    std::iota(dims.begin(), dims.end(), 0);
    ranges::stable_sort(dims, std::less(), [&](int dim) { return std::abs(tensor.along_dense[dim]); });
    for (const int dim : dims) {
      if (tensor.along_dense[dim] == 0) continue;
      in_block[dim] = std::exchange(width, width * step.dense_sizes[dim]);
      elements_.push_back({step.dense_sizes[dim], {tensor.along_dense[dim], 0, 0}});
      is_contiguous_ &= in_block[dim] == tensor.along_dense[dim];
    }
  }

  template <bool IntoBlock>
  void copy(std::span<const int64_t> entries, char* block) const {
    constexpr size_t kAhead = 8;
    const auto move = [](char* in_tensor, char* in_copy, int64_t bytes) {
      IntoBlock ? std::memcpy(in_copy, in_tensor, bytes) : std::memcpy(in_tensor, in_copy, bytes);
    };
    char* rows[kAhead];
    for (size_t i = 0; i < entries.size() + kAhead; ++i) {
      char*& row = rows[i % kAhead];
      if (i >= kAhead) {
        char* const own = block + (i - kAhead) * row_bytes();
        if (is_contiguous_) {
          move(row, own, row_bytes());
        } else {
          Odometer element(elements_, 0);
          for (int64_t n = 0; n < width; ++n, element.advance())
            move(row + element.offset[0] * item_, own + n * item_, item_);
        }
      }
      if (i >= entries.size()) continue;
      row = row_of(entries[i]);
      __builtin_prefetch(row);
      __builtin_prefetch(row + std::min<int64_t>(row_bytes() - 1, kLineBytes));
    }
  }
  int64_t row_bytes() const { return width * item_; }

 private:
  char* row_of(int64_t entry) const {
    int64_t offset = entry * tensor_.along_entries;
    for (size_t axis = 0; const int64_t stride : tensor_.along_coordinates) {
      if (stride != 0) offset += stride * step_.coordinates[axis].of_entry(entry);
      ++axis;
    }
    return tensor_.data + offset * item_;
  }

  const IndexedStep& step_;
  const IndexedTensor& tensor_;
  const int64_t item_;
  Dims elements_;
  bool is_contiguous_ = true;

 public:
  Sizes in_block;  // the strides of the dense dimensions
  int64_t width = 1;
};

class Groups {
 public:
  Groups(const IndexedStep& step, int matrices, Element of_factors)
      : step_(step),
        of_factors_(of_factors),
        writes_matrices_(matrices == 2),
        matrices_(writes_matrices_ ? step.result : step.factors[matrices]),
        first_(step, step.factors[matrices == 0], of_factors),
        second_(step, writes_matrices_ ? step.factors[1] : step.result, step.type),
        axis_(0) {
    while (matrices_.along_coordinates[axis_] == 0 || step.coordinates[axis_].size == 1) ++axis_;
  }

  // By counting. False if a coordinate is out of range.
  bool sort() {
    for (const Coordinates array : step_.coordinates) {
      bool is_outside = false;
      for (int64_t entry = 0, end = array.is_counted ? 0 : step_.entries; entry < end; ++entry)
        is_outside |= uint64_t(array[entry]) >= uint64_t(array.size);
      if (is_outside) return false;
    }
    const Coordinates picks = step_.coordinates[axis_];
    starts_.assign(picks.size + 2, 0);
    for (int64_t entry = 0; entry < step_.entries; ++entry) ++starts_[picks[entry] + 2];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    entries_.resize(step_.entries);
    for (int64_t entry = 0; entry < step_.entries; ++entry) entries_[starts_[picks[entry] + 1]++] = entry;
    starts_.pop_back();
    return true;
  }

  void run(const Machine& machine, Watch* watch) {
    const int64_t row_bytes = first_.row_bytes() + second_.row_bytes();
    const std::vector<Piece> pieces =
        cut(std::clamp<int64_t>(machine.caches.l2 / 4 / row_bytes, 256, kMostRowsInPiece));
    // The pieces of one matrix that is written go in turn.
    Sizes items;
    for (int64_t i = 0; i < std::ssize(pieces); ++i) {
      if (!pieces[i].adds) items.push_back(i);
    }
    const int64_t count = items.size();
    items.push_back(pieces.size());
    if (writes_matrices_ && count < step_.coordinates[axis_].size)
      clear_indexed_result(step_, {0, step_.result_elements});

    // With too few items to share, threads share each product.
    const int wanted = machine.workers_for(price_groups(step_, machine)),
              workers = count >= 2 * wanted ? wanted : 1;
    const Machine each = machine.with_threads(workers > 1 ? 1 : machine.threads);
    std::map<std::pair<int64_t, bool>, KernelTask> products;
    int64_t most_rows = 0;
    for (const Piece& piece : pieces) {
      most_rows = std::max(most_rows, piece.rows());
      if (products.contains({piece.rows(), piece.adds})) continue;
      const Step product = product_of(piece);
      products.try_emplace({piece.rows(), piece.adds}, product, each, choose(product, each));
    }
    const int64_t first_bytes = round_up(most_rows * first_.row_bytes(), kLineBytes);
    share(machine.pool, count, workers, 32 * workers, [&](int64_t, int64_t begin, int64_t end) {
      const Scratch blocks(Scratch::Blocks, first_bytes + most_rows * second_.row_bytes());
      for (int64_t i = items[begin]; i < items[end] && !(watch && watch->should_stop()); ++i)
        multiply(pieces[i], products.at({pieces[i].rows(), pieces[i].adds}), blocks.data(),
                 blocks.data() + first_bytes);
    });
  }

 private:
  struct Piece {
    int64_t group;
    std::span<const int64_t> entries;
    bool adds;

    // Rounded up, so that few plans serve all pieces. The rest are zeros.
    int64_t rows() const {
      constexpr int kKeptBits = 4;
      return round_up(entries.size(), int64_t(1)
                                          << std::max<int>(std::bit_width(entries.size()) - kKeptBits, 0));
    }
  };

  std::vector<Piece> cut(int64_t most_rows) const {
    std::vector<Piece> pieces;
    for (int64_t group = 0; group + 1 < std::ssize(starts_); ++group) {
      const int64_t begin = starts_[group], end = starts_[group + 1],
                    size = even_piece(end - begin, most_rows);
      for (int64_t first = begin; first < end; first += size)
        pieces.push_back({group, std::span(entries_).subspan(first, std::min(size, end - first)),
                          writes_matrices_ && first > begin});
    }
    return pieces;
  }

  Step product_of(const Piece& piece) const {
    Step product = {{{of_factors_, of_factors_, step_.type}}, {}};
    product.scaled = piece.adds;
    const auto add = [&](int64_t size, int64_t in_first, int64_t in_second, int64_t in_matrix) {
      if (size > 1)
        product.dims.push_back({size, writes_matrices_ ? Offsets{in_first, in_second, in_matrix}
                                                       : Offsets{in_first, in_matrix, in_second}});
    };
    for (size_t dim = 0; dim < step_.dense_sizes.size(); ++dim)
      add(step_.dense_sizes[dim], first_.in_block[dim], second_.in_block[dim], matrices_.along_dense[dim]);
    add(piece.rows(), first_.width, second_.width, 0);
    fuse(product.dims);
    return product;
  }

  void multiply(const Piece& piece, const Task& product, char* first, char* second) const {
    const auto gather = [&](const GroupedRows& rows, char* block) {
      const int64_t count = piece.entries.size();
      rows.copy<true>(piece.entries, block);
      std::memset(block + count * rows.row_bytes(), 0, (piece.rows() - count) * rows.row_bytes());
    };
    char* const matrix =
        matrices_.data + piece.group * matrices_.along_coordinates[axis_] * bytes_of(of_factors_);
    gather(first_, first);
    if (writes_matrices_) gather(second_, second);
    const Buffer operands[] = {{first}, {writes_matrices_ ? second : matrix}};
    const Scaling adding = {1, 1, 1, 1};
    product.run(operands, {writes_matrices_ ? matrix : second}, {piece.adds ? &adding : nullptr});
    if (!writes_matrices_) second_.copy<false>(piece.entries, second);
  }

  const IndexedStep& step_;
  const Element of_factors_;  // the result's, if it holds the matrices
  const bool writes_matrices_;
  const IndexedTensor& matrices_;
  const GroupedRows first_, second_;  // the second is written, unless the matrices are
  int axis_;                          // of the coordinate that picks
  Sizes starts_, entries_;            // of each group, and group by group
};

}  // namespace

std::optional<int> find_matrices(const Pass& pass) {
  const Pattern& pattern = pass.pattern;
  if (pattern.leading == 0 || pass.factors.size() != 2 || pass.semiring != Semiring::Plain || !pass.may_copy)
    return std::nullopt;
  // The result may have no strides yet.
  const auto varies = [&](int tensor, int label) {
    return pass.sizes[label] > 1 && (tensor == 2 ? ranges::count(pass.result.term, label) > 0
                                                 : pass.factors[tensor].stride_of(label) != 0);
  };
  double products = 1, widths[3] = {1, 1, 1};
  Labels indexed[3];
  for (int label = 0; label < std::ssize(pass.sizes); ++label) {
    const auto is_in = [&](const Layout& layout) { return ranges::count(layout.term, label) > 0; };
    const bool is_dense = !pattern.has(label) && ranges::any_of(pass.factors, is_in);
    if (is_dense && pass.sizes[label] != 1 && varies(0, label) + varies(1, label) + varies(2, label) < 2)
      return std::nullopt;
    if (is_dense) products *= pass.sizes[label];
    for (int tensor = 0; tensor < 3; ++tensor) {
      if (varies(tensor, label))
        is_dense ? void(widths[tensor] *= pass.sizes[label]) : indexed[tensor].push_back(label);
    }
  }
  const int matrices = ranges::max_element(widths) - widths;
  const Labels& picks = indexed[matrices];
  if (picks.size() != 1 || pattern.leads_with(picks[0]) || products < kLeastMatrix ||
      kLeastSide * std::max(widths[(matrices + 1) % 3], widths[(matrices + 2) % 3]) > products)
    return std::nullopt;
  const int64_t entries = pattern.count_entries(pass.sizes.data());
  const auto is_own = [&](int label) {
    return pass.sizes[label] == 1 || varies(2, label) == pattern.leads_with(label);
  };
  const bool is_worth =
      entries > 0 && (entries >= kLeastGroup * pass.sizes[picks[0]] || products >= kLeastMatrixForOneRow);
  return is_worth && (matrices == 2 || ranges::all_of(pattern.labels, is_own)) ? std::optional(matrices)
                                                                               : std::nullopt;
}

double price_groups(const IndexedStep& step, const Machine& machine) {
  double vectors = (is_complex(step.type) ? 2.0 : 1.0) / machine.geometry().lanes(step.type);
  for (const int64_t size : step.dense_sizes) vectors *= size;
  return step.entries * (kGroupedEntry + vectors * cost::kMultiplyAdd) +
         step.result_elements * bytes_of(step.type) * cost::kCachedByte;
}

bool run_groups(const IndexedStep& step, int matrices, Element of_factors, const Machine& machine,
                Watch* watch) {
  Groups groups(step, matrices, of_factors);
  if (!groups.sort()) return false;
  groups.run(machine, watch);
  return true;
}

}  // namespace fasteinsum::cpu
