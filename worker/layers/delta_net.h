// A gated delta net: a short convolution, and then a recurrence with a state of fixed size.
#pragma once

#include <vector>

#include "kernels/rowwise/delta.h"
#include "worker/layers/layer_block.h"

namespace yoke {

class DeltaNet final : public LayerBlock {
 public:
  DeltaNet(const ModelSource& source, const DeltaShare& share);

  void Run(const Pass& pass, Workspace working, Rows input, const Sum& out) const override;

 private:
  std::vector<Matrix> projections_;  // The convolution's input, the output's gate, beta and alpha.
  Matrix output_;
  rowwise::PrepareDelta prepare_;
  const float* head_norm_;
  bool gates_by_silu_;
  HistoryShare inputs_;
  int64_t state_offset_bytes_;
};

}  // namespace yoke
