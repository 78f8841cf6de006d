// A tree compiled to ATen calls, for any device. It launches kernels and nothing else: it never synchronises.
#pragma once

#include "aten/launch.h"
#include "plan/layouts.h"

namespace fasteinsum::aten {

Pricing pricing_for(const DeviceTraits& device);

class Program {
 public:
  Program(const Tree& tree, const DeviceTraits& device, std::vector<PlanRow>* rows);

  // Calls `poll`, which may throw, between steps.
  void run(at::TensorList inputs, const at::Tensor& result, void (*poll)()) const;

 private:
  struct Instruction {
    Launch launch;
    int left, right, result;  // nodes
    int64_t elements;
    Element type;
  };
  std::vector<Instruction> instructions_;
  int node_count_;
};

}  // namespace fasteinsum::aten
