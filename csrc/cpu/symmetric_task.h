// A tensor times itself, as in a Gram matrix: computes half of the result, and mirrors it.
#pragma once

#include "cpu/task.h"

namespace fasteinsum::cpu {

class SymmetricTask final : public Task {
 public:
  // Infinite unless the result is symmetric or Hermitian, and the chosen kernel can leave half of it out.
  static double price(const Step& step, const Choice& choice);
  SymmetricTask(const Step& step, const Machine& machine, const Choice& choice);

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override;
  StepReport report() const override;

 private:
  KernelTask half_;
  Pool pool_;
  int workers_;
  std::vector<Dim> batch_;
  int64_t side_, row_stride_, column_stride_;
  Element type_;
  bool is_hermitian_;
};

}  // namespace fasteinsum::cpu
