// Llama 3 and its relatives: attention, then a dense feed-forward block.
#include "common/model/blocks/attention.h"
#include "common/model/blocks/feed_forward.h"
#include "common/model/family.h"

namespace yoke {
namespace {

Layer ReadLayer(const LayerReader& layer) {
  // The converter to GGUF permutes the rows of queries and keys.
  const RopePairs pairs = layer.file.gguf() ? RopePairs::kAdjacent : RopePairs::kHalves;
  return {.mixer = GroupedQueryAttention(layer, {.rope_pairs = pairs}),
          .ffn = DenseFfn(layer),
          .mixer_residual = PreNorm(layer, "attn_norm.weight"),
          .ffn_residual = PreNorm(layer, "ffn_norm.weight")};
}

}  // namespace

extern const Family kLlama = {
    .architecture = "llama", .hugging_face = {"llama"}, .read_layer = ReadLayer};

}  // namespace yoke
