// Memory that a thread keeps between calls, so that they pay for neither malloc nor page faults.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/machine.h"
#include "step/dims.h"

namespace fasteinsum::cpu {

class Scratch {
 public:
  // Aligned to a cache line. Growing discards the contents.
  char* reserve(int64_t bytes) {
    if (bytes > size_) {
      size_ = 0;
      memory_.reset(static_cast<char*>(std::aligned_alloc(kLineBytes, round_up(bytes, kLineBytes))));
      if (!memory_) throw std::bad_alloc();
      size_ = bytes;
    }
    return memory_.get();
  }

 private:
  struct Free {
    void operator()(char* memory) const { std::free(memory); }
  };
  std::unique_ptr<char, Free> memory_;
  int64_t size_ = 0;
};

}  // namespace fasteinsum::cpu
