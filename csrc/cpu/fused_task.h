// Runs several steps slice by slice. Each thread takes whole slices through all of them.
#pragma once

#include "core/program.h"
#include "cpu/fusion.h"

namespace fasteinsum::cpu {

class FusedTask final : public Task {
 public:
  FusedTask(const Tree& tree, const FusedSteps& steps, const Machine& machine, std::vector<PlanRow>* rows);

  void run(const Buffer* operands, const Buffer& result, const Context& context) const override;
  void list_kernels(std::vector<std::string>& names) const override { full_.list_kernels(names); }

 private:
  struct Cut {
    int64_t count;
    std::vector<int64_t> byte_strides;  // of each operand, and last of the result
  };

  void run_slices(const Buffer* operands, const Buffer& result, Context context, Range slices) const;

  std::vector<Cut> cuts_;  // innermost first
  Program full_;
  std::optional<Program> last_;  // for a shorter slice at the end of the innermost cut
  Pool pool_;
  int64_t count_;
  int workers_;
};

}  // namespace fasteinsum::cpu
