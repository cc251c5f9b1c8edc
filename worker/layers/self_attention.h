// Grouped-query attention to all earlier tokens.
#pragma once

#include <array>

#include "worker/layers/layer_block.h"

namespace yoke {

class SelfAttention final : public LayerBlock {
 public:
  SelfAttention(const ModelSource& source, const AttentionShare& share);

  void Run(const Pass& pass, Workspace working, Rows input, const Sum& out) const override;

 private:
  std::array<Matrix, 3> qkv_;
  Matrix output_;
  Attention attention_;
  int64_t page_offset_bytes_;
  int64_t layer_page_bytes_;
};

}  // namespace yoke
