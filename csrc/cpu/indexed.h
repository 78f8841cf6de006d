// The kernel of a pass (core/pass.h). It runs over the stored entries of a sparse operand, and arrays of
// coordinates say where each entry lies in the other tensors.
#pragma once

#include <optional>
#include <vector>

#include "core/device.h"
#include "cpu/machine.h"

namespace fasteinsum::cpu {

// One integer for each entry. If it is compressed, it says instead where each coordinate's entries begin, and
// then where the last ones end.
struct Coordinates {
  const char* data;
  int64_t stride;
  bool is_wide;  // int64, and not int32
  int64_t size;  // of the axis
  bool is_counted =
      false;  // then there is no array, and the coordinate moves on after every `stride` entries

  int64_t of_entry(int64_t entry) const { return is_counted ? entry / stride % size : (*this)[entry]; }
  // A counted first axis is compressed too, so there this gives where a coordinate's entries begin.
  int64_t operator[](int64_t place) const {
    if (is_counted) return place * stride;
    return is_wide ? reinterpret_cast<const int64_t*>(data)[place * stride]
                   : reinterpret_cast<const int32_t*>(data)[place * stride];
  }
};

// Its strides are in elements, and 0 for what it lacks.
struct IndexedTensor {
  char* data;
  int64_t along_entries;
  Sizes along_coordinates, along_dense;
};

// result = sum(product of the factors), over the entries and the dense dimensions that the result lacks.
struct IndexedStep {
  Element type;  // one that sums are kept in
  Semiring semiring;
  int64_t entries;
  std::vector<Coordinates> coordinates;
  bool is_compressed;  // the first of those
  Sizes dense_sizes;
  std::vector<IndexedTensor> factors;
  IndexedTensor result;
  int64_t result_elements;       // which lie without gaps
  bool may_take_memory = false;  // to compress rows, to pack a table, or for threads to scatter apart
  Element table_type = type;     // of the factor that find_table gives, which may have 16 bits
};

// Of one factor, in the sum of all of a step's products. It lies without gaps.
struct IndexedGradient {
  IndexedTensor tensor;
  int64_t elements;
};

constexpr bool has_indexed_kernel(Element type, Semiring semiring) {
  if (semiring == Semiring::Plain) return accumulator_of(type) == type;
  return type == Element::F32 || type == Element::F64 || (type == Element::I64 && semiring != Semiring::Log);
}

// If the step only adds up the rows that its entries pick from one factor, that one.
std::optional<int> find_table(const IndexedStep& step, const Machine& machine);

// In cycles of one core.
double price_indexed(const IndexedStep& step, const Machine& machine);

// False if a coordinate is out of range. The result is then unfinished, but no other memory has been touched.
// Sums have a fixed order, so a result repeats bit for bit.
[[nodiscard]] bool run_indexed(const IndexedStep& step, const Machine& machine, Watch* watch);

// These are for the gradients of the first factors of a step, whose own result is not computed. One sweep
// reads each entry's rows once for all of them. It takes float32 and float64 in plain arithmetic.
// The price is infinite if the sweep cannot make these gradients, or should not. Then it must not be run.
double price_gradients(const IndexedStep& step, std::span<const IndexedGradient> gradients,
                       const Machine& machine);
[[nodiscard]] bool run_gradients(const IndexedStep& step, std::span<const IndexedGradient> gradients,
                                 const Machine& machine, Watch* watch);

}  // namespace fasteinsum::cpu
