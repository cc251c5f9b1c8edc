// Qwen2 and Qwen2.5: attention with biases on queries, keys and values, then a dense block.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/family.h"

namespace yoke {
namespace {

constexpr Rename kRenames[] = {
    {"attn_q.bias", "self_attn.q_proj.bias"},
    {"attn_k.bias", "self_attn.k_proj.bias"},
    {"attn_v.bias", "self_attn.v_proj.bias"},
};

Layer ReadLayer(const LayerReader& layer) {
  return {.mixer = GroupedQueryAttention(layer, {}),
          .ffn = DenseFfn(layer),
          .mixer_residual = PreNorm(layer, "attn_norm.weight"),
          .ffn_residual = PreNorm(layer, "ffn_norm.weight")};
}

}  // namespace

extern const Family kQwen2 = {
    .architecture = "qwen2", .hugging_face = {"qwen2", kRenames}, .read_layer = ReadLayer};

}  // namespace yoke
