// A tensor times itself, as in a Gram matrix: computes half of the result, and mirrors it.
#pragma once

#include "cpu/task.h"

namespace fasteinsum::cpu {

class SymmetricTask final : public Task {
 public:
  // Whether the result is symmetric or Hermitian, and its sum long enough to repay the mirroring.
  static bool applies(const Step& step);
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
