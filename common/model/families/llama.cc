// Llama 3 and its relatives: attention, then a dense feed-forward block or routed experts.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/family.h"

namespace yoke {
namespace {

Layer ReadLayer(const LayerReader& layer) {
  // The converter to GGUF permutes the rows of queries and keys.
  const RopePairs pairs = layer.file.gguf() ? RopePairs::kAdjacent : RopePairs::kHalves;
  const bool has_experts = layer.file.gguf() && layer.Has("ffn_gate_inp.weight");
  return {.mixer = GroupedQueryAttention(layer, {.rope_pairs = pairs}),
          .ffn = has_experts ? Moe(layer, {.width_key = "feed_forward_length"}) : DenseFfn(layer),
          .mixer_residual = PreNorm(layer, "attn_norm.weight"),
          .ffn_residual = PreNorm(layer, "ffn_norm.weight")};
}

}  // namespace

extern const Family kLlama = {
    .architecture = "llama", .hugging_face = {"llama"}, .read_layer = ReadLayer};

}  // namespace yoke
