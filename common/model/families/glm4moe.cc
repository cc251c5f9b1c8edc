// GLM-4.5 to 4.7: attention with biases and partial RoPE, then a dense block in the first layers,
// and routed experts with a shared one in the rest.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/family.h"

namespace yoke {
namespace {

Layer ReadLayer(const LayerReader& layer) {
  // No setting says whether the model has these norms.
  const AttentionOptions attention = {.qk_norm = layer.Has("attn_q_norm.weight")};
  return {.mixer = GroupedQueryAttention(layer, attention),
          .ffn = DeepSeekMoe(layer),
          .mixer_residual = PreNorm(layer, "attn_norm.weight"),
          .ffn_residual = PreNorm(layer, "post_attention_norm.weight")};
}

}  // namespace

extern const Family kGlm4Moe = {
    .architecture = "glm4moe", .read_layer = ReadLayer, .has_draft_head = true};

}  // namespace yoke
