#include "python/slicer.h"

#include <pybind11/complex.h>

#include "engine/memory.h"
#include "python/planner.h"

namespace fasteinsum {
namespace {

py::handle slicer;

py::object number_from(std::complex<double> value, int64_t whole, Element kind) {
  if (kind == Element::I64) return py::int_(whole);
  return value.imag() == 0 ? py::cast(value.real()) : py::cast(value);
}

}  // namespace

void set_slicer(py::object run_within_memory) { slicer = run_within_memory.release(); }

py::object ask_slicer(std::string_view equation, py::handle operands, const Keywords& keywords,
                      py::handle out, const char* original) {
  using py::literals::operator""_a;
  const Scaling scaling = keywords.scaling.value_or(Scaling());
  py::dict options("optimize"_a = optimize_from(keywords.order), "out"_a = out,
                   "alpha"_a = number_from(scaling.alpha, scaling.whole_alpha, keywords.factors),
                   "beta"_a = number_from(scaling.beta, scaling.whole_beta, keywords.factors));
  if (keywords.semiring != Semiring::Plain) options["semiring"] = kSemiringNames[int(keywords.semiring)];
  if (original && patch_limit() < INT64_MAX) options["memory_limit"] = patch_limit();
  return owned(try_calling(slicer, equation, operands, options, original));
}

}  // namespace fasteinsum
