// Grouped-query attention with a gate for each head's values, and perhaps an index that chooses the
// blocks of tokens to attend to.
#pragma once

#include <vector>

#include "worker/layers/layer_block.h"

namespace yoke {

class GatedAttention final : public LayerBlock {
 public:
  GatedAttention(const ModelSource& source, const AttentionShare& share);

  void Run(const Pass& pass, Workspace working, Rows input, const Sum& out) const override;

 private:
  // Adds the index's heads, which start at `projected`, to `heads`.
  IndexSearch PrepareIndex(const Pass& pass, Workspace working, Rows projected,
                           rowwise::PrepareHeads& heads) const;

  std::vector<Matrix> projections_;  // Queries with their gates, keys, values, and the index's two.
  Matrix output_;
  const float* query_norm_;
  const float* key_norm_;
  rowwise::Rope rope_;
  EntryAttention attention_;
  int64_t page_offset_bytes_;

  IndexShape index_;
  BlockIndexShare index_share_;
  const float* index_query_norm_;
  const float* index_key_norm_;
};

}  // namespace yoke
