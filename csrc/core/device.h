// What runs the nodes of a program. A device compiles a step or a pass to a task, and the task runs it.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <thread>

#include "core/pass.h"
#include "core/tree.h"

namespace fasteinsum {

using Progress = std::atomic<int64_t>;  // the cycles of the work that is done, by the cost model

// Looks after one long run: lets Ctrl-C end it, and counts its progress.
class Watch {
 public:
  // `poll` throws to end the run. The `progress` may be null.
  Watch(void (*poll)(), Progress* progress) : poll_(poll), progress_(progress) {}

  // Any thread may ask, but only the one that made the watch polls. Kernels then return with their work
  // undone.
  bool should_stop() {
    if (!is_stopped_ && std::this_thread::get_id() == owner_) poll();
    return is_stopped_;
  }
  void throw_if_stopped() const {
    if (is_stopped_) std::rethrow_exception(reason_);
  }
  void advance(double cycles) const {
    if (progress_) *progress_ += int64_t(cycles);
  }

 private:
  void poll() try { poll_(); } catch (const std::exception&) {
    reason_ = std::current_exception();
    is_stopped_ = true;
  }

  void (*poll_)();
  Progress* progress_;
  const std::thread::id owner_ = std::this_thread::get_id();
  std::atomic<bool> is_stopped_ = false;
  std::exception_ptr reason_;
};

// Where a tensor lies: at an address, or in an object of the library that a device calls.
struct Buffer {
  char* data = nullptr;
  const void* object = nullptr;
  int64_t offset = 0;  // into the object, in elements

  Buffer moved_by(int64_t elements, Element type) const {
    return object ? Buffer{nullptr, object, offset + elements} : Buffer{data + elements * bytes_of(type)};
  }
};

// What a run has found in its values.
struct Findings {
  std::atomic<bool> overflow = false, underflow = false;  // that the checks of its steps could not rule out
  std::atomic<bool> skipped_zeros = false;
};

// What may differ between two runs of one plan, apart from the tensors.
struct Context {
  const Scaling* scaling = nullptr;
  Watch* watch = nullptr;  // of a long run
  Findings* findings = nullptr;
  const int64_t* sizes = nullptr;  // by label, where a pass finds the count of its entries

  bool should_stop() const { return watch && watch->should_stop(); }
};

// The bytes that running something takes, beyond its operands and its result.
struct Footprint {
  int64_t intermediates = 0, scratch = 0;

  int64_t total() const { return intermediates + scratch; }
};

// Immutable, and holds no pointer to data.
class Task {
 public:
  virtual ~Task() = default;
  virtual void run(const Buffer* operands, const Buffer& result, const Context& context) const = 0;
  virtual StepReport report() const { return {}; }
  virtual void list_kernels(std::vector<std::string>& names) const { names.push_back(report().kernel); }

  double cycles = 0;  // of one core, or what stands for them on the device
  Footprint memory;
};

// Several steps as one task.
struct Fusion {
  std::vector<int> members, inputs;  // nodes
  std::unique_ptr<const Task> task;
  std::vector<PlanRow> rows;
};

class Device {
 public:
  virtual ~Device() = default;
  virtual double price(const Step& step) const = 0;
  virtual std::unique_ptr<const Task> compile(const Step& step) const = 0;
  // Null if it would cost more cycles than the `most`.
  virtual std::unique_ptr<const Task> compile_within(const Step&, double /*most*/) const { return nullptr; }
  // It also chooses the result's strides, unless the pass has them. The task takes the factors, and then the
  // indices.
  virtual std::unique_ptr<const Task> compile_pass(Pass& pass) const = 0;

  // Whether its tasks take buffers by address.
  virtual bool is_addressed() const = 0;
  // Gives every intermediate a layout.
  virtual void arrange(Tree& tree) const = 0;
  // By the node that each computes. They have rows only if `described`.
  virtual std::map<int, Fusion> fuse(const Tree&, bool /*described*/) const { return {}; }
  // What it costs that an intermediate waits in memory.
  virtual double price_keeping(int64_t /*bytes*/) const { return 0; }
};

}  // namespace fasteinsum
