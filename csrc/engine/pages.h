// Memory for large results and intermediates on the CPU. Having the system fault in and zero fresh pages
// takes longer than most steps do, so these blocks lie on huge pages, and a bounded amount of freed ones is
// used again.
#pragma once

#include "platform/system.h"

namespace fasteinsum {

using platform::kHugePage;

// For kHugePage bytes or more. It throws OutOfMemory if the system refuses.
void* take_pages(size_t bytes);
void give_back_pages(void* start);
size_t size_of_pages(void* start);

void release_spare_pages();
// Before a call that needs this much of its own, offers spare pages to the system if they are in its way.
void make_room_for(int64_t bytes);

// A cached plan is many small blocks on the C library's heap, which split the free space between freed
// tensors. So a program whose shapes keep changing would hold ever more of it. Every so many plans, this
// returns that space to the system.
void note_new_plan();

// While one lives, this thread's new blocks go back to the system when they are freed.
class WithoutSparePages {
 public:
  WithoutSparePages();
  ~WithoutSparePages();

 private:
  bool before_;
};

}  // namespace fasteinsum
