#include "cpu/symmetric_task.h"

#include <cmath>
#include <cstring>

namespace fasteinsum::cpu {
namespace {

// Measured on Zen 3.
constexpr double kMirrorCycles = 1.5;    // for each output
constexpr double kDiagonalColumns = 22;  // that a row computes for nothing, since tiles straddle the diagonal
constexpr int64_t kBand = 16;  // rows that are mirrored together, so that whole cache lines are read

Step triangular(Step step) {
  step.triangular = true;
  return step;
}

template <class Item, bool Conjugates = false>
void mirror_band(char* matrix, int64_t side, int64_t first, int64_t row_stride, int64_t column_stride) {
  const auto at = [&](int64_t row, int64_t column) {
    return matrix + (row * row_stride + column * column_stride) * int64_t(sizeof(Item));
  };
  const int64_t last = std::min(first + kBand, side);
  for (int64_t column = 0; column < last; ++column) {
    for (int64_t row = std::max(first, column + 1); row < last; ++row) {
      Item item;
      std::memcpy(&item, at(row, column), sizeof item);
      if constexpr (Conjugates) item = std::conj(item);
      std::memcpy(at(column, row), &item, sizeof item);
    }
  }
}

auto mirror_for(Element type, bool conjugates) {
  using C64 = std::complex<float>;
  using C128 = std::complex<double>;
  if (conjugates) return type == Element::C64 ? mirror_band<C64, true> : mirror_band<C128, true>;
  switch (bytes_of(type)) {
    case 1: return mirror_band<uint8_t>;
    case 2: return mirror_band<uint16_t>;
    case 4: return mirror_band<uint32_t>;
    case 8: return mirror_band<uint64_t>;
    default: return mirror_band<C128>;
  }
}

bool is_symmetric(const Step& step) {
  if (!step.twins || step.scaled) return false;
  const Dims rows = select(step.dims, &Dim::is_row), columns = select(step.dims, &Dim::is_column);
  const auto is_alike = [](const Dim& dim) {
    return dim.is_row() || dim.is_column() || dim.stride[kLeft] == dim.stride[kRight];
  };
  return rows.size() == 1 && columns.size() == 1 && rows[0].size == columns[0].size &&
         rows[0].stride[kLeft] == columns[0].stride[kRight] && ranges::all_of(step.dims, is_alike);
}

}  // namespace

double SymmetricTask::price(const Step& step, const Choice& choice) {
  if (!choice.row->family->skips_triangle || !is_symmetric(step)) return INFINITY;
  const double computed = 0.5 + kDiagonalColumns / volume(select(step.dims, &Dim::is_row));
  return choice.cycles * computed + kMirrorCycles * footprint(step.dims, kResult);
}

SymmetricTask::SymmetricTask(const Step& step, const Machine& machine, const Choice& choice)
    : half_(triangular(step), machine, {choice.row, choice.cycles / 2}),
      pool_(machine.pool),
      type_(step.element[kResult]),
      is_hermitian_(is_complex(step.element[kLeft]) && step.conjugated[kLeft] != step.conjugated[kRight]) {
  const Dims batch = select(step.dims, &Dim::is_batch);
  batch_.assign(batch.begin(), batch.end());
  Dim row = select(step.dims, &Dim::is_row)[0], column = select(step.dims, &Dim::is_column)[0];
  if (row.distance(kResult) < column.distance(kResult)) std::swap(row, column);
  side_ = row.size;
  row_stride_ = row.stride[kResult];
  column_stride_ = column.stride[kResult];
  const double mirroring = kMirrorCycles * footprint(step.dims, kResult);
  workers_ = std::clamp<double>(mirroring / machine.cycles_per_thread, 1, machine.threads);
  cycles = price(step, choice);
  memory = half_.memory;
}

void SymmetricTask::run(const Buffer* operands, const Buffer& result, const Context& context) const {
  half_.run(operands, result, context);
  const int64_t bands = ceil_div(side_, kBand), tasks = bands * volume(batch_);
  const auto mirror = mirror_for(type_, is_hermitian_);
  share(pool_, tasks, workers_, 8 * workers_, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      int64_t rest = task / bands, offset = 0;
      for (const Dim& dim : batch_) {
        offset += rest % dim.size * dim.stride[kResult];
        rest /= dim.size;
      }
      mirror(result.data + offset * bytes_of(type_), side_, task % bands * kBand, row_stride_,
             column_stride_);
    }
  });
}

StepReport SymmetricTask::report() const {
  StepReport report = half_.report();
  report.kernel += ", symmetric";
  return report;
}

}  // namespace fasteinsum::cpu
