// The functions of NumPy and of libraries on top of it, as spellings of the entry. Each gives None for a call
// that the original has to run: one that it might read differently, refuse, warn of, or answer otherwise.
#pragma once

#include "arrays/entry.h"

namespace fasteinsum::arrays {

// Whether this release's einsum does so with `optimize`. Python tries it at import.
extern bool pairs_add_to_zero;

py::object numpy_einsum(Objects args, PyObject* out, PyObject* optimize, PyObject* keywords);
py::object tensordot(PyObject* a, PyObject* b, PyObject* axes, Spelling spelling);
// pyscf's or cotengra's, which contract in pairs. The keywords are those of fasteinsum.einsum.
py::object library_einsum(Objects args, PyObject* keywords, int threads, Spelling spelling);

// The fast way in for fasteinsum.einsum and for a Plan, on arrays and on tensors.
// The binding for tensors hands its entry over once torch is loaded.
void set_tensor_entry(Entry entry);

// None if Python has to look at the call.
py::object try_einsum(Objects args, PyObject* keywords);

// What a Plan has fixed, read once.
class Prepared {
 public:
  Prepared(std::string equation, std::vector<Sizes> shapes, py::dict keywords);
  // The `keywords` of the call may be null.
  py::object try_call(Objects operands, PyObject* keywords) const;

 private:
  std::string equation_;
  std::vector<Sizes> shapes_;
  py::dict given_;  // which `keywords_` borrows from
  Keywords keywords_;
};

}  // namespace fasteinsum::arrays
