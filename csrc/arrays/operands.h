// Where arrays meet the engine: which ones it can read and write.
#pragma once

#include "arrays/numpy.h"
#include "core/device.h"
#include "core/plan.h"

namespace fasteinsum::arrays {

// A call's arrays. It holds a reference to each.
class Arrays {
 public:
  Arrays() = default;
  ~Arrays();

  // Lists, numbers and whatever else NumPy can convert become arrays. False if one cannot.
  bool take(Objects objects);
  std::span<PyArrayObject* const> all() const { return arrays_; }
  // Why no kernel can read one of them, or nullptr.
  const char* obstacle() const;
  py::object promoted_dtype() const;

  // Fills in the two lists. An array that is not addressable is first replaced by a copy.
  void read();
  int64_t bytes_to_copy() const;
  // The same with nothing but the sizes.
  void read_sizes();

  Operands operands;
  InlineVector<Buffer, 6> buffers;

 private:
  InlineVector<PyArrayObject*, 6> arrays_;
  InlineVector<int64_t, 48> numbers_;  // that the operands point to
};

// Whether each element starts at a multiple of its size from the first.
bool is_addressable(PyArrayObject* array);
// Writes its strides in elements.
void count_strides(PyArrayObject* array, int64_t* strides);
inline std::span<const int64_t> sizes_of(PyArrayObject* array) {
  return {reinterpret_cast<const int64_t*>(PyArray_DIMS(array)), size_t(PyArray_NDIM(array))};
}

inline const int64_t* byte_strides_of(PyArrayObject* array) {
  return reinterpret_cast<const int64_t*>(PyArray_STRIDES(array));
}

// Whether kernels may store to it while they read the operands.
bool may_write_into(PyArrayObject* out, const Arrays& operands);

// New arrays, and views.
py::object allocate_result(const Sizes& shape, const Sizes& element_strides, PyArray_Descr* dtype);

// For an expression that only reorders. The array may have any dtype and any strides.
py::object view_of(const Expression& expression, PyArrayObject* array);

}  // namespace fasteinsum::arrays
