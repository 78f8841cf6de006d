// Memory that a thread keeps between calls, so that they pay for neither malloc nor page faults.
#pragma once

#include <cstdint>

namespace fasteinsum::cpu {

// Borrows the calling thread's block for one use. A use that nests, as from a signal handler, gets another.
class Scratch {
 public:
  enum Use { Packing, PartialSums, Intermediates, SliceIntermediates, SliceTotals, Blocks, kUses };

  Scratch(Use use, int64_t bytes) : use_(use), data_(bytes > 0 ? borrow(bytes) : nullptr) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (data_) give_back();
  }

  // Aligned to a cache line.
  char* data() const { return data_; }

  // Of all threads, in use or not.
  static int64_t total_bytes();
  // Returns to the system every thread's blocks that are not in use.
  static void release_all();
  // The same for those of which less than half has been used since this was last called.
  static void release_unneeded();

 private:
  char* borrow(int64_t bytes) const;
  void give_back() const;

  Use use_;
  char* data_;
};

}  // namespace fasteinsum::cpu
