#include "worker/layers/self_attention.h"

namespace yoke {

SelfAttention::SelfAttention(const ModelSource& source, const AttentionShare& share)
    : LayerBlock(source, share.norm),
      qkv_{source.loader.LoadMatrix(share.query), source.loader.LoadMatrix(share.key),
           source.loader.LoadMatrix(share.value)},
      output_(source.loader.LoadMatrix(share.output)),
      attention_{
          .heads = share.heads.size(),
          .kv_heads = share.kv_heads.size(),
          .head_width = source.spec.head_width,
          .group_size = source.spec.group_size(),
          .first_in_group = share.heads.begin % source.spec.group_size(),
          // RoPE turns whole heads, so its magnitude only scales the scores.
          .scale = source.spec.attention_scale * source.rope.magnitude * source.rope.magnitude,
          .query_norm = source.loader.LoadVector(share.query_norm),
          .key_norm = source.loader.LoadVector(share.key_norm),
          .epsilon = epsilon_,
          .frequencies = source.rope.frequencies,
          .pairs = source.rope.pairs,
          .next_weights = {output_.data, static_cast<size_t>(share.output.source.bytes())}},
      page_offset_bytes_(share.page_offset_bytes),
      layer_page_bytes_(share.page_bytes) {}

void SelfAttention::Run(const Pass& pass, Workspace working, Rows input, const Sum& out) const {
  const Rows qkv = working.Take(qkv_[0].rows + qkv_[1].rows + qkv_[2].rows);
  KvLayer kv = pass.KvAt(page_offset_bytes_);
  kv.has_next_layer = page_offset_bytes_ + 2 * layer_page_bytes_ <= kv.page_stride_bytes;
  pass.backend.Project(pass.batch.rows, Norm(input), qkv_, qkv);
  const Operand heads = pass.backend.Attend(pass.batch, qkv, attention_, kv);
  pass.backend.ProjectInto(pass.batch.rows, heads, output_, out);
}

}  // namespace yoke
