#include "core/dims.h"

namespace fasteinsum {
namespace {

bool continues(const Dim& inner, const Dim& outer) {
  return ranges::all_of(kSides, [&](Side s) { return outer.stride[s] == inner.stride[s] * inner.size; }) &&
         outer.addend_stride == inner.addend_stride * inner.size;
}

// Moves leading dimensions to `to` until they hold `tile` elements. A long one is split at a
// divisor, if it has one near enough.
void move_tile(Dims& from, Dims& to, int64_t tile) {
  while (!from.empty() && tile > 1) {
    Dim& dim = from[0];
    for (int64_t part = tile; part <= 4 * tile && 2 * part <= dim.size; ++part) {
      if (dim.size % part != 0) continue;
      to.push_back({part, dim.stride, dim.addend_stride});
      dim.size /= part;
      for (int64_t& stride : dim.stride) stride *= part;
      dim.addend_stride *= part;
      return;
    }
    tile = ceil_div(tile, dim.size);
    to.push_back(dim);
    from.erase(0);
  }
}

}  // namespace

int64_t span_of(DimSpan dims, Side side) {
  int64_t span = 1;
  for (const Dim& dim : dims) span += (dim.size - 1) * dim.distance(side);
  return span;
}

bool has_negative_stride(DimSpan dims, Side side) {
  return ranges::any_of(dims, [side](const Dim& dim) { return dim.stride[side] < 0; });
}

int64_t least_stride(DimSpan dims, Side side) {
  int64_t least = INT64_MAX;
  for (const Dim& dim : dims) {
    if (dim.in(side)) least = std::min(least, dim.distance(side));
  }
  return least;
}

int64_t leading_run(DimSpan dims, Side side) {
  int64_t run = 1;
  for (const Dim& dim : dims) {
    if (dim.stride[side] != run) break;
    run *= dim.size;
  }
  return run;
}

int64_t offset_in_addend(DimSpan dims, int64_t flat) {
  int64_t offset = 0;
  for (const Dim& dim : dims) {
    offset += flat % dim.size * dim.addend_stride;
    flat /= dim.size;
  }
  return offset;
}

void sort_by(Dims& dims, Side side) {
  // Insertion sort is stable and, unlike std::stable_sort, does not allocate.
  const auto key = [side](const Dim& dim) { return static_cast<uint64_t>(dim.distance(side) - 1); };
  for (int i = 1; i < dims.size(); ++i) {
    for (int j = i; j > 0 && key(dims[j]) < key(dims[j - 1]); --j) std::swap(dims[j], dims[j - 1]);
  }
}

void fuse(Dims& dims) {
  for (int inner = 0; inner < dims.size(); ++inner) {
    for (int outer = 0; outer < dims.size(); ++outer) {
      if (outer == inner || !continues(dims[inner], dims[outer])) continue;
      dims[inner].size *= dims[outer].size;
      dims.erase(outer);
      if (outer < inner) --inner;
      outer = -1;
    }
  }
}

void interleave(Dims& dims, Side first, Side second, int64_t tile) {
  sort_by(dims, first);
  const int64_t second_stride = least_stride(dims, second);
  if (dims.size() < 2 || second_stride >= tile || dims[0].distance(second) == second_stride) return;
  Dims ordered;
  move_tile(dims, ordered, tile);
  sort_by(dims, second);
  move_tile(dims, ordered, ceil_div(tile, second_stride));
  sort_by(dims, first);
  for (const Dim& dim : dims) ordered.push_back(dim);
  dims = ordered;
}

}  // namespace fasteinsum
