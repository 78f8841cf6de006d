// ATen as a device, for tensors on any hardware. It launches kernels and nothing else: it never synchronises.
#pragma once

#include "core/layouts.h"
#include "torch/aten/launch.h"

namespace fasteinsum::aten {

class Library : public Device {
 public:
  explicit Library(const DeviceTraits& traits) : traits_(traits) {}

  double price(const Step& step) const override {
    // A copy counts for more than its time, so that a layout that avoids one wins.
    constexpr double kCopiedByte = 8;
    const Launch launch(step, traits_);
    return launch.cycles + kCopiedByte * launch.report().copied_bytes;
  }
  std::unique_ptr<const Task> compile(const Step& step) const override {
    return std::make_unique<Launch>(step, traits_);
  }
  bool is_addressed() const override { return false; }
  void arrange(Tree& tree) const override { choose_layouts(tree, {*this, 0, 1}); }

 private:
  DeviceTraits traits_;
};

}  // namespace fasteinsum::aten
