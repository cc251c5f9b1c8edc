#include "worker/layers/self_attention.h"

namespace yoke {

SelfAttention::SelfAttention(const ModelSpec& model, const AttentionShare& share,
                             const float* frequencies, WeightLoader& loader)
    : norm_(loader.LoadVector(share.norm)),
      qkv_{loader.LoadMatrix(share.query), loader.LoadMatrix(share.key),
           loader.LoadMatrix(share.value)},
      output_(loader.LoadMatrix(share.output)),
      attention_{.heads = share.heads.size(),
                 .kv_heads = share.kv_heads.size(),
                 .head_width = model.head_width,
                 .group_size = model.heads / model.kv_heads,
                 .first_in_group = share.heads.begin % (model.heads / model.kv_heads),
                 .scale = model.attention_scale,
                 .query_norm = loader.LoadVector(share.query_norm),
                 .key_norm = loader.LoadVector(share.key_norm),
                 .epsilon = model.norm_epsilon,
                 .frequencies = frequencies,
                 .pairs = model.rope_adjacent_pairs ? RopePairs::kAdjacent : RopePairs::kHalves},
      page_offset_bytes_(share.page_offset_bytes),
      layer_page_bytes_(share.page_bytes) {}

void SelfAttention::AddTo(const Pass& pass, float scale) const {
  if (attention_.heads > 0) {
    const Rows qkv{pass.qkv, qkv_[0].rows + qkv_[1].rows + qkv_[2].rows};
    KvLayer kv = pass.kv;
    kv.base += page_offset_bytes_;
    kv.has_next_layer = page_offset_bytes_ + 2 * layer_page_bytes_ <= kv.page_stride_bytes;
    pass.backend.Project(pass.batch.rows, {pass.residual, norm_, attention_.epsilon}, qkv_, qkv);
    const Operand heads = pass.backend.Attend(pass.batch, qkv, attention_, kv);
    pass.backend.ProjectInto(pass.batch.rows, heads, output_, pass.relay.Term(scale));
  }
  pass.relay.EndBlock();
}

}  // namespace yoke
