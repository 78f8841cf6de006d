// NumPy's products as more spellings of an einsum.
#pragma once

#include "arrays/numpy.h"

namespace fasteinsum::arrays {

struct Product {
  const char* name;
  enum Kind {
    Stacked,  // of matrices or vectors on the last axes. The other axes broadcast.
    Dot,      // over one axis of each operand. All the others are kept.
    Kron
  } kind;
  // Stacked: the most axes of each matrix or vector. Dot: the summed axis, counted from the end.
  int left_axes, right_axes;
  bool takes_vectors = true;  // in place of matrices
  bool conjugates_left = false;
};

constexpr Product kMatmul = {"matmul", Product::Stacked, 2, 2};
constexpr Product kMatvec = {"matvec", Product::Stacked, 2, 1, false};
constexpr Product kVecmat = {"vecmat", Product::Stacked, 1, 2, false, true};
constexpr Product kVecdot = {"vecdot", Product::Stacked, 1, 1, false, true};
constexpr Product kDot = {"dot", Product::Dot, 1, 2};
constexpr Product kInner = {"inner", Product::Dot, 1, 1};
constexpr Product kKron = {"kron", Product::Kron, 0, 0};

// With fewer elements in both operands, a call is all overhead.
constexpr int64_t kFewElements = 128;

// Null if NumPy is to run the call. `out` may be null, and a profile compares with original(a, b).
py::object try_product(const Product& product, PyObject* a, PyObject* b, PyObject* out, PyObject* original);

// Gets between NumPy's functions in C and their callers, or steps out again. Returns the names of those that
// are not built as we know them, and so stay NumPy's.
std::vector<std::string> hook_products(bool on);

}  // namespace fasteinsum::arrays
