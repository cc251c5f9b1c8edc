// Grouped-query attention, with the norm before it.
#pragma once

#include <array>

#include "worker/layers/pass.h"
#include "worker/layers/weight_loader.h"

namespace yoke {

class SelfAttention {
 public:
  // `frequencies` are the model's, in the back end's memory.
  SelfAttention(const ModelSpec& model, const AttentionShare& share, const float* frequencies,
                WeightLoader& loader);

  // Adds `scale` times the block's output to the residual.
  void AddTo(const Pass& pass, float scale = 1) const;

 private:
  const float* norm_;
  std::array<Matrix, 3> qkv_;
  Matrix output_;
  Attention attention_;
  int64_t page_offset_bytes_;
  int64_t layer_page_bytes_;
};

}  // namespace yoke
