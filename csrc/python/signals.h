// Lets Ctrl-C end a long call of our own functions.
#pragma once

namespace fasteinsum {

// Runs Python's signal handlers, and throws what they raise. The caller need not hold the GIL.
void poll_signals();

// Where an original runs no handlers and takes no GIL while it computes, neither may a call that stands in
// for it: a handler could leave an update in place half done, and the GIL's owner may be waiting for this
// thread. While one of these lives, poll_signals does nothing in its thread.
class Uninterrupted {
 public:
  explicit Uninterrupted(bool applies);
  Uninterrupted(const Uninterrupted&) = delete;
  ~Uninterrupted();

  static bool is_on();

 private:
  bool is_outermost_;
};

}  // namespace fasteinsum
