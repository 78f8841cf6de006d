#include "cpu/kernels/stream/plan.h"

#ifdef __SANITIZE_THREAD__
extern "C" void AnnotateIgnoreWritesBegin(const char*, int), AnnotateIgnoreWritesEnd(const char*, int);
#endif

namespace {

// A block that has moved back stores the bits that its neighbour does, perhaps at the same time.
// This exempts those blocks, and no others, from ThreadSanitizer.
struct RepeatedStores {
#ifdef __SANITIZE_THREAD__
  explicit RepeatedStores(bool repeats) : repeats_(repeats) {
    if (repeats_) AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  }
  ~RepeatedStores() {
    if (repeats_) AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
  }
  bool repeats_;
#else
  explicit RepeatedStores(bool) {}
#endif
};

}  // namespace

#define FE_LOOPS "cpu/kernels/stream/loops.h"
#include "cpu/simd/each_set.h"

namespace fasteinsum::cpu {

void (*stream_loops(Isa isa))(const StreamPlan&, const Job&) { return FE_FOR_SET(isa, run_stream); }

}  // namespace fasteinsum::cpu
