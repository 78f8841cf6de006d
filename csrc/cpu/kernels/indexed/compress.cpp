// Turns the rows of a list of entries into pointers to where each row begins.
#include "cpu/kernels/indexed/plan.h"

namespace fasteinsum::cpu {
namespace {

constexpr double kCompressedEntry = 2;  // in cycles (Zen 3)

// Sets the starts of the rows that a part of the entries owns: those after the last row of the part before.
// It walks backwards, so that a row's first entry is stored last, and then gives each empty row the next
// one's start. False unless the part's rows are in order.
template <class Index>
bool compress_part(const Index* rows, int64_t stride, Range entries, Range own_rows, int64_t* starts) {
  std::fill(starts + own_rows.begin, starts + own_rows.end, entries.end);
  int64_t entry = entries.end - 1;
  _Pragma("GCC unroll 4") for (int64_t after = own_rows.end - 1; entry >= entries.begin; --entry) {
    const int64_t row = rows[entry * stride];
    if (row > after) return false;
    if (row < own_rows.begin) break;
    starts[after = row] = entry;
  }
  for (; entry >= entries.begin; --entry) {
    if (rows[entry * stride] != own_rows.begin - 1) return false;
  }
  for (int64_t row = own_rows.end - 1, start = entries.end; row >= own_rows.begin; --row)
    starts[row] = start = std::min(start, starts[row]);
  return true;
}

}  // namespace

bool compress_rows(const Coordinates rows, int64_t entries, const Machine& machine, int64_t* starts) {
  const int parts = machine.workers_for(entries * kCompressedEntry);
  Sizes first_rows = {0};
  for (int part = 1; part <= parts; ++part) {
    const int64_t last = rows[start_of(part, entries, parts) - 1];
    if (last < 0 || last >= rows.size || last + 1 < first_rows.back()) return false;
    first_rows.push_back(last + 1);
  }
  std::fill(starts + first_rows.back(), starts + rows.size + 1, entries);
  std::atomic<bool> is_in_order = rows[0] >= 0;
  share(machine.pool, parts, parts, parts, [&](int64_t, int64_t part, int64_t) {
    const Range own = {start_of(part, entries, parts), start_of(part + 1, entries, parts)},
                own_rows = {first_rows[part], first_rows[part + 1]};
    if (!(rows.is_wide
              ? compress_part(reinterpret_cast<const int64_t*>(rows.data), rows.stride, own, own_rows, starts)
              : compress_part(reinterpret_cast<const int32_t*>(rows.data), rows.stride, own, own_rows,
                              starts)))
      is_in_order = false;
  });
  return is_in_order;
}

}  // namespace fasteinsum::cpu
